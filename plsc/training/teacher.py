"""The model whose embeddings a run learns: opening it, and the settings that follow from it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from plsc.backbones import Architecture
from plsc.checkpoint import Checkpoint
from plsc.checkpoint.files import Tensors
from plsc.checkpoint.manifest import TeacherRecord
from plsc.convert import open_foreign
from plsc.declarations.values import Size, image_size_of, sides
from plsc.errors import UserError
from plsc.models.identity import are_alike
from plsc.models.loading import load
from plsc.models.model import Model
from plsc.preprocessing import Preprocessing, UnknownInput
from plsc.settings import Settings

_ONCE_ASSUMED: list[dict[str, Any]] = [
    {"preprocessing": name, "resize_filter": "area", "resize_mode": "stretch"}
    for name in ("insightface", "adaface")
]


@dataclass(frozen=True)
class Teacher:
    model: Model  # on the CPU, and without mirroring
    given: Mapping[str, Any]  # the keywords that it was loaded with

    @cached_property
    def network(self) -> tuple[Architecture, Tensors] | None:
        """What a step's program needs to hold it. A Paddle export and a user's stored Layer lack that."""
        checkpoint, source = self.model.checkpoint, self.model.source
        if checkpoint:
            is_known = checkpoint.architecture.is_built_in
            return (checkpoint.architecture, checkpoint.backbone_weights()) if is_known else None
        try:
            foreign = open_foreign(source, **self.given)
            return foreign.architecture, foreign.backbone_weights()
        except UserError:
            return None

    def runs_in_the_step(self, settings: Settings) -> bool:
        return not settings.teacher_once and self.network is not None

    def record(self, settings: Settings) -> TeacherRecord:
        own = self.model.preprocessing
        mirrored = replace(self.model, preprocessing=replace(own, mirror=not own.array))
        shares_space = settings.embedding_size == self.model.embedding_size
        return TeacherRecord.of(
            str(self.model.source), (self.model.signature, mirrored.signature), shares_space
        )

    def loaded(self, settings: Settings) -> Preprocessing:
        """What the loader makes. Each model's images are shrunk from it, so that neither loses detail."""
        student, own = settings.model_input, self.model.preprocessing
        if settings.teacher_once or student.array:
            return student
        size: Size = image_size_of(list(map(max, sides(student.image_size), sides(own.image_size))))
        resize_filter = student.resize_filter if size == student.image_size else own.resize_filter
        return replace(student, image_size=size, resize_filter=resize_filter)


def open_teacher(settings: Settings, resumed: Checkpoint | None) -> Teacher | None:
    teacher = None
    if settings.teacher:
        try:
            teacher = _described(settings, resumed)
        except UserError as error:
            is_open = isinstance(error, UnknownInput) and settings.pretrained
            needs_converting = is_open or "--output_name" in str(error)
            advice = " (to `plsc convert`, and take its checkpoint)" if needs_converting else ""
            raise UserError(f"teacher: {error}{advice}") from error
    if resumed:
        _refuse_another(teacher, resumed)
    elif not teacher and (settings.teacher_weight or settings.teacher_once):
        raise UserError("teacher_weight or teacher_once is set, but there is no teacher: give --teacher")
    return teacher


def _described(settings: Settings, resumed: Checkpoint | None) -> Teacher:
    """`preprocessing` describes a teacher that does not say its input, unless it is for `pretrained`."""
    source = settings.teacher or ""
    opening = partial(load, source, device="cpu", mirror=False, batch_size=settings.batch_size)
    if saved := resumed and resumed.manifest.teacher:
        # An earlier release may have assumed an input. The teacher's recorded embeddings show which.
        for given in ({}, *_ONCE_ASSUMED):
            with suppress(UserError):
                if are_alike(saved.signature(False), (model := opening(**given)).signature):
                    return Teacher(model, given)
    try:
        return Teacher(opening(), {})
    except UnknownInput:
        if settings.pretrained or not settings.preprocessing:
            raise
    return Teacher(opening(preprocessing=settings.preprocessing), {"preprocessing": settings.preprocessing})


def with_sizes_of(
    teacher: Teacher, settings: Settings, given: Collection[str], is_pretrained: bool
) -> Settings:
    """The student takes the teacher's sizes, unless they are `given` by the user or fixed by its weights."""
    is_free = not is_pretrained or "embedding_size" in settings.architecture.adaptable
    if is_free and "embedding_size" not in given:
        settings = settings.with_values(embedding_size=teacher.model.embedding_size)
    own = teacher.model.preprocessing
    settings = settings.with_unset(image_size=own.image_size, **own.framing)
    if (settings.resize_mode, settings.crop_share) != (own.resize_mode, own.crop_share):
        raise UserError(
            "the teacher and the student crop images differently, so their embeddings would not compare. "
            f"Give --resize_mode {own.resize_mode} --crop_share {own.crop_share:g}, or convert the teacher "
            f"with --resize_mode {settings.resize_mode} --crop_share {settings.crop_share:g}"
        )
    return settings


def refuse_other_input(settings: Settings, teacher: Teacher) -> None:
    if (array := teacher.model.preprocessing.array) != settings.input_array:
        raise UserError(
            f"the teacher takes {array or 'images'}, and the student {settings.input_array or 'images'}"
        )


def _refuse_another(teacher: Teacher | None, resumed: Checkpoint) -> None:
    saved = resumed.manifest.teacher
    if saved and teacher and are_alike(saved.signature(False), teacher.model.signature):
        return
    if saved or teacher:
        now = teacher.model.source if teacher else "not set"
        before = f"another model, which was {saved.source}" if saved else "none"
        raise UserError(
            f"teacher is {now}, but checkpoint {resumed.path} had {before}; to go on with this one, give the "
            "checkpoint as --pretrained, with another --output"
        )
