"""The source files of the three packages."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
_PACKAGES = [ROOT / "mlrt", ROOT / "ops" / "mlrt_ops", ROOT / "scheduler" / "mlrt_scheduler"]


def _module_name(path, package):
    return ".".join(path.relative_to(package.parent).with_suffix("").parts)


# The file of each module, by the module's name.
SOURCES = {
    _module_name(path, package).removesuffix(".__init__"): path
    for package in _PACKAGES
    for path in sorted(package.rglob("*.py"))
}
