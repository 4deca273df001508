"""Lowerings of TensorFlow's operators, which the TFLite and SavedModel importers share.

Each takes an `Emitter`, then the operator's inputs by position, and then its attributes as
keyword-only parameters, under the names that both formats give them. Images are NHWC.
Those that take only a function that emits kernels serve the ONNX importer too.
"""
