"""`load` and `parse`, which make a `Program` from a file or from text."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from mlrt.api.program import Program
from mlrt.api.specs import parse_input_shapes
from mlrt.frontends.file_kinds import as_path
from mlrt.frontends.output_selection import OutputSelection
from mlrt.frontends.trainable import TrainableWeights
from mlrt.loading import LoadOptions, compile_file, compile_text
from mlrt_ops.host.garbage import collector_paused, trim_heap

# Loading a program of fewer ops frees too little memory to be worth a walk of the heap.
_TRIM_OPS = 200


def load(
    path: str | os.PathLike[str],
    *,
    trainable: bool | str | Iterable[str] = False,
    shapes: Mapping[str, Sequence[int | str | None] | None] | None = None,
    outputs: str | Iterable[str] | None = None,
    mmap: bool = False,
) -> Program:
    """Load a `.mlrt`, `.mlir`, `.onnx` or `.tflite` file, or a TensorFlow SavedModel.

    Args:
        path: The file, or a SavedModel's folder. Once loaded, the program does not depend on it.
        trainable: Makes a model's weights its `variables`: all, or those whose names match.
        shapes: Replaces the shapes that a model declares for these inputs. Each is written as
            for `TensorSpec`: `{"image": (1, None, None, 3)}`.
        outputs: Replaces a model's outputs with these of its tensors, by name. What they do not
            need is left out, so it need not be supported. The inputs stay as they are.
        mmap: Maps the weights from their files instead of copying them, so processes share them.
            Nothing may then write to those files while the program lives.

    Returns:
        The compiled program.

    Raises:
        ProgramError: The file cannot be read, or its model does not fit `shapes`.
        InputError: An option is malformed, or names something that the model lacks.
        TypeError: `path` is not a path. `mlrt.backend.prepare` takes an ONNX model in memory.

    Example:
        >>> mlrt.trace(lambda x: {"y": -x}, np.int64(0)).save("negate.mlrt")
        >>> mlrt.load("negate.mlrt").run_sync(2)
        {'y': array(-2)}
    """
    options = LoadOptions(
        TrainableWeights(trainable),
        parse_input_shapes({} if shapes is None else shapes),
        mmap,
        outputs=OutputSelection.parse(outputs),
    )
    module = compile_file(as_path(path), options)
    with collector_paused:
        program = Program(module)
    if sum(len(function.ops) for function in module.functions.values()) >= _TRIM_OPS:
        trim_heap()
    return program


def parse(text: str) -> Program:
    """Compile a program from its text.

    Args:
        text: The program, in the format of docs/text.md.

    Returns:
        The compiled program.

    Raises:
        ProgramError: The text is malformed, or its types do not agree.

    Example:
        >>> program = mlrt.parse('''
        ... func.func @main(%x: tensor<i64>) -> tensor<i64> {
        ...   %y = np.negative(%x)
        ...   return %y
        ... }''')
        >>> program.run_sync(2)
        {'output_0': array(-2)}
    """
    return Program(compile_text(text))
