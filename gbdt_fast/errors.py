"""User-facing exceptions and warnings."""

import contextlib
import contextvars
import dataclasses
import enum
import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self

_MAX_WARNING_LINES = 20


class InputError(ValueError):
    """Invalid data, an invalid setting or argument, or a malformed file.

    The message is one line that names the column, parameter or file at fault. This is a subclass
    of `ValueError`.
    """


class CellTypeError(InputError, TypeError):
    """A cell has an unsupported type, such as a list. `args` is (column name, detail).

    The base classes and the message match what scikit-learn's estimator checks expect.
    """

    def __str__(self) -> str:
        column, detail = self.args
        return f"column {column!r}: each argument must be a string, a number or a date ({detail})"


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message has the `pip install` command."""


class ClusterError(RuntimeError):
    """A Dask worker was lost during distributed training.

    Attributes:
        model: A `Model` with the completed boosting rounds, which `init_model` can resume from,
            or None if no round was completed.
    """

    model: Any = None


class WarningKind(enum.StrEnum):
    """The subject of a `DataWarning`. One call raises at most one warning of each kind."""

    FILE_STRUCTURE = enum.auto()
    """Lines of a file were skipped, or its header, encoding or sheet was guessed."""
    METADATA = enum.auto()
    """Rows were dropped, or cells were uncertain, in the target or another metadata column."""
    CELL_PARSING = enum.auto()
    """Cells of a feature column were unparsable or ambiguous."""
    EXCLUDED_COLUMNS = enum.auto()
    """Columns are not used as features."""
    TARGET = enum.auto()
    """The inferred task or classes may not be the intended ones."""
    LEAKAGE = enum.auto()
    """A feature may leak the target."""
    UNSEEN_CATEGORIES = enum.auto()
    """New data has more unseen categories or IDs than training predicts."""
    MISSING_VALUES = enum.auto()
    """New data lacks the values of a column that had them in training."""
    TRAINING = enum.auto()
    """The model, its validation score or its intervals have a limitation."""
    CONVERSION = enum.auto()
    """An imported or exported model needs its input prepared differently."""
    OTHER = enum.auto()
    """Any other subject."""

    def tag_messages(self, messages: Iterable[str]) -> list[TaggedMessage]:
        """Return `messages` with this kind. A message that already has a kind keeps it."""
        return [
            text if isinstance(text, TaggedMessage) else TaggedMessage.from_text(text, self)
            for text in messages
        ]


class TaggedMessage(str):
    """A warning's text with its kind. It is a `str`, as `Dataset.warnings` documents."""

    kind: WarningKind

    @classmethod
    def from_text(cls, text: str, kind: WarningKind) -> Self:
        """Return a copy of `text` with `kind`."""
        message = cls(text)
        message.kind = kind
        return message


class DataWarning(UserWarning):
    """Part of the data was skipped, or the data differs from the training data.

    Examples are an unused column, an unparsed cell and an unseen category. The call still
    completes. For new data, the `on_unknown` setting turns these into errors or silences them.

    One call raises at most one warning of each kind, with a line for each column or file.

    Attributes:
        kind: The warning's subject.
        messages: All its lines. The warning's text has the first 20.
    """

    kind: WarningKind = WarningKind.OTHER
    messages: tuple[str, ...] = ()


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block to a `MissingExtraError` that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"the optional dependency {error.name} is not installed: "
            f"pip install 'gbdt-fast[{extra}]'"
        ) from None


def emit_data_warnings(
    messages: Iterable[str], kind: WarningKind = WarningKind.OTHER, prefix: str = ""
) -> None:
    """Raise one `DataWarning` for each kind among `messages`, or defer that to the enclosing scope.

    `kind` applies to the messages that have none yet, and `prefix` is prepended to all.
    """
    tagged_messages = [
        TaggedMessage.from_text(prefix + message, message.kind)
        for message in kind.tag_messages(messages)
    ]
    if scope := _get_open_scope():
        scope.messages += tagged_messages
    elif tagged_messages:
        _WarningScope(tagged_messages).raise_new_kinds()


@contextlib.contextmanager
def merge_data_warnings() -> Iterator[None]:
    """Raise at most one `DataWarning` of each kind for a block, or for a decorated function.

    The warnings are deferred to the end of the outermost such block, or to `flush_data_warnings`.
    """
    if _get_open_scope():
        yield
        return
    scope = _WarningScope()
    try:
        with scope.activate():
            yield
    finally:
        scope.raise_new_kinds()


def flush_data_warnings() -> None:
    """Raise the deferred warnings before a long computation. Their kinds are not raised again."""
    if scope := _get_open_scope():
        scope.raise_new_kinds()


@contextlib.contextmanager
def capture_data_warnings() -> Iterator[list[TaggedMessage]]:
    """Yield a list that receives the messages emitted in the block, which raise no warning."""
    scope = _WarningScope(raised_kinds=set(WarningKind))
    with scope.activate():
        yield scope.messages


@dataclasses.dataclass
class _WarningScope:
    """The messages of one public call, and the kinds that it has already raised."""

    messages: list[TaggedMessage] = dataclasses.field(default_factory=list)
    raised_kinds: set[WarningKind] = dataclasses.field(default_factory=set)
    is_open: bool = True
    """False after the block. A thread or task that copied the context may outlive it."""

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with _current_scope.set(self):
            try:
                yield
            finally:
                self.is_open = False

    def raise_new_kinds(self) -> None:
        """Warn once for each kind not yet raised, at the first caller outside this package."""
        for kind in dict.fromkeys(message.kind for message in self.messages):
            if kind in self.raised_kinds:
                continue
            self.raised_kinds.add(kind)
            texts = tuple(dict.fromkeys(str(text) for text in self.messages if text.kind is kind))
            lines = list(texts[:_MAX_WARNING_LINES])
            if n_omitted := len(texts) - len(lines):
                lines.append(f"and {n_omitted:,} more of this kind")
            warning = DataWarning("\n".join(lines))
            warning.kind, warning.messages = kind, texts
            warnings.warn(warning, stacklevel=_count_internal_frames())


_current_scope = contextvars.ContextVar[_WarningScope | None]("warning_scope", default=None)


def _get_open_scope() -> _WarningScope | None:
    scope = _current_scope.get()
    return scope if scope and scope.is_open else None


def _count_internal_frames() -> int:
    """Return the number of innermost stack frames in this package, including this function's."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    internal = itertools.takewhile(
        lambda module: module.startswith("gbdt_fast.") or module == "contextlib", modules
    )
    return len(list(internal))
