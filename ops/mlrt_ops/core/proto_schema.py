"""Protobuf message classes from short descriptions, for formats whose own package is not needed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

# A field's name, its number, its type, and whether it repeats. The type is another message's name,
# or a scalar type as protobuf spells it, such as "INT64".
Field: TypeAlias = tuple[str, int, str, bool]


def message_classes(
    package: str, schema: Mapping[str, Sequence[Field]], imports: Sequence[Any] = ()
) -> dict[str, Any]:
    """Return a class for each message of `schema`, by name. Call this once for each `package`.

    A field may also have one of the message classes in `imports` as its type, by its short name.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(
        name=f"mlrt/{package}.proto",
        package=f"mlrt.{package}",
        syntax="proto3",
        dependency=sorted({cls.DESCRIPTOR.file.name for cls in imports}),
    )
    messages = {cls.DESCRIPTOR.name: cls.DESCRIPTOR.full_name for cls in imports}
    messages |= {name: f"{file.package}.{name}" for name in schema}
    for message, fields in schema.items():
        descriptor = file.message_type.add(name=message)
        for name, number, kind, repeated in fields:
            type_field = (
                {"type_name": f".{messages[kind]}"}
                if kind in messages
                else {"type": f"TYPE_{kind}"}
            )
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            descriptor.field.add(name=name, number=number, label=label, **type_field)
    pool = descriptor_pool.Default()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(messages[name]))
        for name in schema
    }
