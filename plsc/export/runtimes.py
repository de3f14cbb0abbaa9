"""Exported models as embedders, on the runtimes that they are deployed with."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle

from passes import ir
from plsc import device
from plsc.errors import UserError
from plsc.export.feeding import Feeding
from plsc.export.record import KEY, Record
from plsc.importing import require_extra
from plsc.options.values import Size, image_size_of, sides

# The size of arcface_paddle's and InsightFace's models, for one that does not state its own.
_USUAL_IMAGE_SIZE = 112


class PaddleEmbedder:
    """A Paddle inference model. `record` is None if it was not exported by plsc."""

    def __init__(self, model_file: Path, params_file: Path, feeding: Feeding | None = None) -> None:
        self._feeding = feeding or Feeding()
        _require_files(model_file, params_file)
        self.record = Record.of_paddle_model(model_file)
        # oneDNN's layout is kept per thread. Any NHWC program that ran on ours would scramble this model.
        self._thread = ThreadPoolExecutor(1)
        try:
            config = paddle.inference.Config(str(model_file), str(params_file))
            config.disable_glog_info()
            if b"NHWC" in model_file.read_bytes():  # oneDNN takes one layout a model, and images are NCHW.
                config.disable_onednn()
            config.set_cpu_math_library_num_threads(_threads())
            device.current().configure_predictor(config)
            self._predictor = self._thread.submit(paddle.inference.create_predictor, config).result()
            self._input = self._predictor.get_input_handle(self._predictor.get_input_names()[0])
            self._output = self._predictor.get_output_handle(self._predictor.get_output_names()[0])
            self._batch, self.image_size = _sizes(_declared_input(model_file))
            self.embedding_size = _trial_run(self)
        except Exception as error:  # Paddle's C++ errors arrive as half a dozen built-in types.
            raise UserError(
                f"{model_file} and {params_file} do not run as a Paddle model of embeddings: {_brief(error)}"
            ) from error

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self._thread.submit(_in_batches, self._run, self._feeding(images), self._batch).result()

    def _run(self, images: np.ndarray) -> np.ndarray:
        self._input.copy_from_cpu(np.ascontiguousarray(images))
        self._predictor.run()
        return self._output.copy_to_cpu()


class OnnxEmbedder:
    """An ONNX model. `record` is None if it was not exported by plsc."""

    def __init__(
        self, onnx_file: Path, feeding: Feeding | None = None, size: Size = _USUAL_IMAGE_SIZE
    ) -> None:
        _require_files(onnx_file)
        require_extra("onnx", "onnxruntime", "onnx")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _threads()
        options.log_severity_level = 4  # Errors are raised as well as logged.
        installed = onnxruntime.get_available_providers()
        providers = [provider for provider in device.current().onnx_providers() if provider[0] in installed]
        providers.append(("CPUExecutionProvider", {}))
        try:
            self._session = onnxruntime.InferenceSession(onnx_file, options, providers)
            self._input = self._session.get_inputs()[0]
            self._batch, self.image_size = _sizes(self._input.shape, size)
            self._feeding = (feeding or Feeding()).or_else(Feeding.of_onnx_model(onnx_file))
            self.embedding_size = _trial_run(self)
        except Exception as error:  # onnxruntime's errors have no narrower base.
            raise UserError(
                f"{onnx_file} does not run as an ONNX model of embeddings: {_brief(error)}"
            ) from error
        text = self._session.get_modelmeta().custom_metadata_map.get(KEY)
        self.record = Record.parse(text, onnx_file) if text else None

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return _in_batches(self._run, self._feeding(images), self._batch)

    def _run(self, images: np.ndarray) -> np.ndarray:
        dtype = self._input.type.removeprefix("tensor(").removesuffix(")")
        images = np.rint(images) if dtype == "uint8" else images
        fed = images.astype("float32" if dtype == "float" else dtype, copy=False)
        return self._session.run(None, {self._input.name: fed})[0]


def _declared_input(model_file: Path) -> list[int]:
    if model_file.suffix == ".pdmodel":
        return ir.input_shape_of_program_desc(model_file.read_bytes())
    program = ir.read_program(str(model_file))
    return next(op.result(0).shape for op in program.global_block().ops if ir.kind(op) in ("data", "feed"))


def _sizes(shape: Sequence[object], usual: Size = _USUAL_IMAGE_SIZE) -> tuple[int | None, Size]:
    """The batch size, if it is fixed, and the image size."""
    batch, *_, height, width = (size if isinstance(size, int) and size > 0 else None for size in shape)
    return batch, image_size_of([height, width]) if height and width else usual


def _in_batches(run: Callable[[np.ndarray], np.ndarray], images: np.ndarray, batch: int | None) -> np.ndarray:
    if batch is None:
        return run(images)
    filled = np.resize(images, (-(-len(images) // batch), batch, *images.shape[1:]))
    return np.concatenate([run(part) for part in filled])[: len(images)]


def _trial_run(embedder: PaddleEmbedder | OnnxEmbedder) -> int:
    """The embedding size, found by a run that also shows up a wrong input."""
    shape = embedder(np.zeros((3, 3, *sides(embedder.image_size)), np.float32)).shape
    if len(shape) != 2 or shape[0] != 3:
        raise ValueError(f"3 images give an output of shape {list(shape)}")
    return shape[1]


def _require_files(*paths: Path) -> None:
    for path in paths:
        if not path.is_file():
            raise UserError(
                f"{path} {'is a folder, not a model file' if path.exists() else 'does not exist'}"
            )


def _threads() -> int:
    return paddle.get_flags("FLAGS_paddle_num_threads")["FLAGS_paddle_num_threads"]


def _brief(error: Exception) -> str:
    return " ".join(str(error).split("Error Message Summary:")[-1].split()).strip("- ")[:300]
