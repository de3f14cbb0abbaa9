"""The model whose embeddings a run learns."""

import hashlib
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from plsc.backbones import Architecture
from plsc.checkpoint import Checkpoint, migration
from plsc.checkpoint.agreement import on_first_rank
from plsc.checkpoint.files import Tensors
from plsc.checkpoint.manifest import TeacherRecord
from plsc.convert import open_foreign
from plsc.data import Batch, Dataset, hashing
from plsc.data.images.decoding import preprocess, resize
from plsc.distributed import job
from plsc.drafts import replacing
from plsc.errors import UserError
from plsc.evaluation import Embedder, Options, embed_all
from plsc.evaluation.embedding import ForgivingImages, unit_rows
from plsc.models.identity import ModelIdentity
from plsc.models.loading import load
from plsc.models.model import Model
from plsc.preprocessing import ArrayKind, Preprocessing, UnknownInput, UnknownOutput
from plsc.progress import progress
from plsc.settings import Layers, Level, Settings
from plsc.settings.values import image_size_of, sides

Targets = Callable[[Batch], np.ndarray]  # float32 [batch, the teacher's embedding size]

_IMAGES_A_FILE = 16384
_IMAGES_A_BEAT = 512
# A student shares its teacher's space once their embeddings of so many images have this mean cosine.
_COMPARED_IMAGES = 64
_LEARNT_COSINE = 0.5


@dataclass(frozen=True)
class Teacher:
    model: Model  # on the CPU, and without mirroring
    given: Mapping[str, Any]  # the keywords that it was loaded with
    is_embedded_once: bool

    @cached_property
    def network(self) -> tuple[Architecture, Tensors] | None:
        """What a step's program needs to hold it. A Paddle export and a user's stored Layer lack that."""
        checkpoint = self.model.checkpoint
        source = self.model.source
        if checkpoint:
            is_known = checkpoint.architecture.is_built_in
            return (checkpoint.architecture, checkpoint.backbone_weights()) if is_known else None
        try:
            foreign = open_foreign(source, **self.given)
            return foreign.architecture, foreign.backbone_weights()
        except UserError:
            return None

    @property
    def runs_in_the_step(self) -> bool:
        return not self.is_embedded_once and self.network is not None

    @cached_property
    def record(self) -> TeacherRecord:
        own = self.model.preprocessing
        mirrored = replace(self.model, preprocessing=replace(own, mirror=not own.array))
        return TeacherRecord(
            source=str(self.model.source),
            signatures=[TeacherRecord.encoded(each.signature) for each in (self.model, mirrored)],
            shares_space=False,
            weights=self.model.weights_checksum,
            earlier=self.model.teacher,
        )

    def shape_the_student(self, layers: Layers) -> None:
        """The student takes the teacher's sizes, unless the user or its own weights fix them."""
        own = self.model.preprocessing
        if not layers.settings.pretrained or "embedding_size" in Architecture.of(layers.settings).adaptable:
            layers.add(Level.STORED, "the teacher", embedding_size=self.model.embedding_size)
        layers.add(Level.SUGGESTED, "the teacher", image_size=own.image_size, **own.framing)
        settings = layers.settings
        if (settings.resize_mode, settings.crop_share) != (own.resize_mode, own.crop_share):
            raise UserError(
                "the teacher and the student crop images differently, so their embeddings would not compare. "
                f"Give --resize_mode {own.resize_mode} --crop_share {own.crop_share:g}, or convert the "
                f"teacher with --resize_mode {settings.resize_mode} --crop_share {settings.crop_share:g}"
            )

    def refuse_other_input(self, student: ArrayKind | None) -> None:
        array = self.model.preprocessing.array
        if array != student:
            raise UserError(f"the teacher takes {array or 'images'}, and the student {student or 'images'}")

    def loaded(self, student: Preprocessing) -> Preprocessing:
        """What the loader makes. Each model's images are shrunk from it, so that neither loses detail."""
        own = self.model.preprocessing
        if self.is_embedded_once or student.array:
            return student
        size = image_size_of(list(map(max, sides(student.image_size), sides(own.image_size))))
        resize_filter = student.resize_filter if size == student.image_size else own.resize_filter
        return replace(student, image_size=size, resize_filter=resize_filter)

    def is_learnt_by(self, student: Embedder, options: Options, dataset: Dataset) -> bool:
        """Whether the student gives nearly the teacher's embeddings.

        They must also agree once their mean is taken off, because the mean tells no two images apart.
        """
        if student.embedding_size != self.model.embedding_size:
            return False
        places = np.arange(min(_COMPARED_IMAGES, len(dataset)))
        images = ForgivingImages(
            dataset.images, hashing.shuffled(hashing.stream("teacher"), places, len(dataset))
        )
        with job.alone():
            ours = embed_all(student, images, replace(options, mirror=False))
            theirs = embed_all(self.model.embedder, images, self.model.options())
        centred = unit_rows(ours - ours.mean(0)) * unit_rows(theirs - theirs.mean(0))
        return bool(min((ours * theirs).sum(1).mean(), centred.sum(1).mean()) >= _LEARNT_COSINE)

    def targets(
        self, settings: Settings, dataset: Dataset, say: Callable[[str], None], heartbeat: Callable[[], None]
    ) -> Targets | None:
        """Its embeddings of each batch, where the step does not compute them. Call on every rank."""
        if self.runs_in_the_step:
            return None
        model = load(
            self.model.source,
            device=settings.device,
            mirror=False,
            batch_size=settings.batch_size,
            **self.given,
        )
        # A run of an earlier release did not crop for its teacher.
        model = replace(
            model, preprocessing=replace(model.preprocessing, **Preprocessing.of(settings).framing)
        )
        if not self.is_embedded_once:
            say("the teacher runs before each step, because its network cannot be built into the step")
            return partial(_embedded, model)
        made_of = (self.record.signatures, dataset.fingerprint, dataset.marks)
        folder = settings.output_folder / f"teacher-{hashlib.sha256(repr(made_of).encode()).hexdigest()[:12]}"
        say(f"the teacher's embeddings are computed once, into {folder}")
        parts = _stored(model, dataset, folder, heartbeat)
        return lambda batch: np.array(
            [parts[index // _IMAGES_A_FILE][index % _IMAGES_A_FILE] for index in batch.indices.tolist()],
            np.float32,
        )


def open_teacher(settings: Settings, resumed: Checkpoint | None) -> Teacher | None:
    saved = resumed.manifest.teacher if resumed else None
    teacher = None
    if settings.teacher:
        try:
            teacher = Teacher(*_described(settings, saved), settings.teacher_once)
        except UserError as error:
            # The flags that would describe it are those of the pretrained weights.
            lacks_input = isinstance(error, UnknownInput) and settings.pretrained
            needs_converting = lacks_input or isinstance(error, UnknownOutput)
            advice = " (to `plsc convert`, and take its checkpoint)" if needs_converting else ""
            raise UserError(f"teacher: {error}{advice}") from error
    if resumed and (saved or teacher) and not (saved and teacher and _is_recorded(teacher.model, saved)):
        now = teacher.model.source if teacher else "not set"
        before = f"another model, which was {saved.source}" if saved else "none"
        raise UserError(
            f"teacher is {now}, but checkpoint {resumed.path} had {before}; to go on with this one, give the "
            "checkpoint as --pretrained, with another --output"
        )
    if not resumed and not teacher and (settings.teacher_weight or settings.teacher_once):
        raise UserError("teacher_weight or teacher_once is set, but there is no teacher: give --teacher")
    return teacher


def _is_recorded(model: Model, saved: TeacherRecord) -> bool:
    return model.is_same(ModelIdentity.of_teacher(saved, mirror=False))


def _described(settings: Settings, saved: TeacherRecord | None) -> tuple[Model, dict[str, Any]]:
    """`preprocessing` describes a teacher that does not say its input, unless it is for `pretrained`."""
    opening = partial(
        load, settings.teacher or "", device="cpu", mirror=False, batch_size=settings.batch_size
    )
    own: dict[str, Any] = {"preprocessing": settings.preprocessing}
    if saved:
        for given in ({}, own, *migration.TEACHERS_INPUTS):
            with suppress(UserError):
                model = opening(**given)
                if _is_recorded(model, saved):
                    return model, given
    try:
        return opening(), {}
    except UnknownInput:
        if settings.pretrained or not settings.preprocessing:
            raise
    return opening(**own), own


def _embedded(model: Model, batch: Batch) -> np.ndarray:
    own = model.preprocessing
    images = batch.images
    if not own.array:
        images = preprocess(np.stack([resize(each, own.image_size, own.resize_filter) for each in images]))
    return model.embedder(images).astype(np.float32)


def _stored(model: Model, dataset: Dataset, folder: Path, heartbeat: Callable[[], None]) -> list[np.ndarray]:
    """float16 files, mapped into memory. Those of an earlier start are kept."""
    starts = range(0, len(dataset), _IMAGES_A_FILE)
    doing = f"write to {folder}"
    files = [folder / f"{start:012d}.npy" for start in starts]
    missing = on_first_rank(lambda: [at for at, file in enumerate(files) if not file.exists()], doing)
    for at in progress(missing, "Embedding with the teacher", f"blocks of {_IMAGES_A_FILE:,} images"):
        indices = np.arange(starts[at], min(starts[at] + _IMAGES_A_FILE, len(dataset)))
        rows = []
        beats = math.ceil(len(indices) / (_IMAGES_A_BEAT * job.world_size()))
        for some in np.array_split(indices, beats):
            heartbeat()
            # The loader never gives a broken image, so its row is never read.
            rows.append(embed_all(model.embedder, ForgivingImages(dataset.images, some), model.options()))
        on_first_rank(partial(_write, files[at], np.concatenate(rows)), doing)
    return [np.load(file, mmap_mode="r") for file in files]


def _write(file: Path, rows: np.ndarray) -> None:
    file.parent.mkdir(exist_ok=True)
    with replacing(file) as scratch, open(scratch, "wb") as stream:
        np.save(stream, rows.astype(np.float16))
