"""The JSON of a verdict, and its schema."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from toposentry.results import AlarmKind, ImageResult, Verdict, as_row, suspicion


class StreamState(BaseModel):
    """The stream alarm's state after one upload."""

    number: int = Field(description="How many uploads have had a verdict since the start, with this one.")
    counted: bool = Field(description="False for a near copy of a recent upload, which is weaker evidence.")
    level: float = Field(description="The evidence that high scores have built up. The alarm rings at 1.")
    alarm: AlarmKind | None = Field(
        description="The alarm that this upload raised: `attacked` or `altered` after a run of high scores, "
        "or `probing` if it is one of many near copies that look like an attacker's queries."
    )


class Answer(BaseModel):
    """The verdict on one upload. For an animation, it is that of the most suspicious frame."""

    # The answer has every attribute of `ImageResult`, even one that this schema does not describe.
    model_config = ConfigDict(extra="allow")

    verdict: Verdict = Field(
        description="`attacked` if the image looks crafted to fool the model, `altered` if it is unlike the "
        "clean images in another way, and otherwise `clean`."
    )
    prediction: str = Field(description="The model's class or labels. It is empty for an embedding model.")
    reason: str | None = Field(description="Why the image was flagged, in one word.")
    recovered: str | None = Field(
        description="The prediction that an `attacked` image most likely had before."
    )
    region: tuple[int, int, int, int] | None = Field(
        description="The left, top, right and bottom pixel of any part that made the image `attacked`."
    )
    p_value: float = Field(description="The image is flagged if this is at most `alpha`.")
    attacked_p_value: float = Field(description="The p-value for `attacked`, scaled to compare with `alpha`.")
    altered_p_value: float = Field(description="The p-value for `altered`, scaled in the same way.")
    alpha: float = Field(description="The service's false positive rate.")
    score: float = Field(description="The detector's score. Higher means more suspicious.")
    evidence: dict[str, float | None] = Field(
        description="The separate measurements, in standard deviations. A skipped one is null."
    )
    path: str = Field(description="Always `upload`. The name of an uploaded file is not read.")
    frame: int = Field(description="The index of the frame that this answer describes.")
    frames: int = Field(description="The number of frames in the file. All of them were scored.")
    reading: str | None = Field(
        description="The unusual way of decoding the file that got it flagged, if any."
    )
    trusted: bool = Field(
        description="Whether the image is a copy of one that was blank or common in the fit."
    )
    sentry: str = Field(
        description="The first 12 digits of the SHA-256 of the `.sentry` file that judged it."
    )
    stream: StreamState
    outputs: list[float] = Field(
        description="The model's own output, such as its logits. JSON has no infinity, so minus infinity is "
        "given as the lowest float32, about -3.4e38."
    )
    embedding: list[float] = Field(description="The image's embedding, of unit length.")

    @classmethod
    def of(cls, frames: Sequence[ImageResult], stream: StreamState, sentry: str, alpha: float) -> Self:
        """Return the answer for an upload, from the results of all its frames."""
        result = min(frames, key=suspicion)
        arrays = {name: np.nan_to_num(getattr(result, name)).tolist() for name in ("outputs", "embedding")}
        return cls(**as_row(result), **arrays, frames=len(frames), stream=stream, sentry=sentry, alpha=alpha)


class Health(BaseModel):
    """The service is ready for requests."""

    status: Literal["ready"]
