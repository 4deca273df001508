"""`nn.regex_replace` hands sets of ASCII characters to `re`, which must not change a result."""

import numpy as np
import pytest

from mlrt.ir import registry

TEXTS = np.array(["", "a-b,,[c]\\ 1_2\v\t^é", "\udcff!:x"], object)
SETS = [r"[!-/\[\\\]]", r"[\s\d]+", "[,[]+", "[^a]", r"[\W]", "[é,]", "[[:alpha:]]", "[a][,]"]


@pytest.mark.parametrize("pattern", SETS)
@pytest.mark.parametrize(("rewrite", "every"), [("", True), ("<>", False), (r"\0\0", True)])
def test_a_set_matches_as_it_does_in_a_group(pattern, rewrite, every):
    run = registry.lookup("nn.regex_replace").run
    alone, grouped = (run(TEXTS, x, rewrite, every) for x in (pattern, f"(?:{pattern})"))
    assert alone.tolist() == grouped.tolist()
