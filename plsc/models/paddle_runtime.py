"""A Paddle inference model as an embedder."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from passes import ir
from plsc import device, launcher
from plsc.backbones.lookups import LookupCheck
from plsc.backbones.registry import BACKBONES
from plsc.convert.record import Record, beyond_the_record, refuse_output_name
from plsc.errors import failing_as
from plsc.models.exported import ExportedEmbedder, require_files
from plsc.preprocessing import Preprocessing, UnknownInput
from plsc.process import refuse_a_fork, using_paddle
from plsc.settings.values import image_size_of


class PaddleEmbedder(ExportedEmbedder):
    def __init__(
        self, model_file: Path, params_file: Path, given: Mapping[str, Any], here: device.Device | None = None
    ) -> None:
        require_files(model_file, params_file)
        record = Record.of_paddle_model(model_file)
        refuse_output_name(given, model_file)
        # oneDNN's layout is kept per thread. Any NHWC program that ran on ours would scramble this model.
        self._thread = ThreadPoolExecutor(1)
        with failing_as(f"{model_file} and {params_file} do not run as a Paddle model of embeddings"):
            with using_paddle():
                (batch, *shape), self._check = _declared_input(model_file)
            if record:
                given = beyond_the_record(given, record.architecture, model_file)
            elif not given.keys() >= {"input_mean", "input_std"}:
                raise UnknownInput(model_file)
            if not record and min(shape[-2:]) > 0:
                given = {**given, "image_size": image_size_of(shape[-2:])}
            fed = replace(record.fed if record else Preprocessing(mirror=True), **given)
            config = paddle.inference.Config(str(model_file), str(params_file))
            config.disable_glog_info()
            # oneDNN corrupts the heap or gives wrong numbers for some ops, so only known networks get it.
            if not record or record.architecture.backbone not in BACKBONES:
                config.disable_onednn()
            config.set_cpu_math_library_num_threads(launcher.default_threads())
            (here or device.current()).configure_predictor(config)
            with using_paddle():
                self._predictor = self._thread.submit(paddle.inference.create_predictor, config).result()
            super().__init__(record, fed, batch if batch > 0 else None)

    def _run(self, images: np.ndarray) -> np.ndarray:
        refuse_a_fork()
        if self._check:
            self._check(images)
        fed = np.ascontiguousarray(self.fed.from_standard(images))
        return self._thread.submit(self._predict, fed).result()

    def _predict(self, images: np.ndarray) -> np.ndarray:
        predictor = self._predictor
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(images)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


def _declared_input(model_file: Path) -> tuple[list[int], LookupCheck | None]:
    """Its shape, and its check."""
    if model_file.suffix == ".pdmodel":
        return ir.input_of_program_desc(model_file.read_bytes()), None
    program = ir.read_program(str(model_file))
    image = next(op.result(0) for op in program.global_block().ops if ir.kind(op) in ("data", "feed"))
    return image.shape, LookupCheck(program, image)
