"""A study's results, ready to show. Its Markdown file has the same cells and notes."""

import pydantic

SUFFIX = ".comparison.json"  # of the file in which a study stores its `Comparison`


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)


class Gap(_Part):
    """A difference in one score with its 95% interval, in percentage points or units of reward."""

    mean: float
    low: float
    high: float
    digits: int = pydantic.Field(ge=0, le=9)  # to show after the decimal point

    @property
    def text(self) -> str:
        """The difference as a table shows it, such as "+20.0 [-4.8, +44.8]"."""
        mean, low, high = (f"{x:+.{self.digits}f}" for x in (self.mean, self.low, self.high))
        return f"{mean} [{low}, {high}]"


class Difference(_Part):
    """The scores of the arm `ours` minus those of the arm `theirs`."""

    ours: str
    theirs: str
    seeds: tuple[int, int]  # how many seeds of each arm were compared
    covers_seeds: bool  # False if an arm that is not scripted has a single seed
    first: Gap | None  # after the first attempt; None if the arms cannot be paired
    last: Gap | None  # after the last attempt

    @property
    def label(self) -> str:
        """The subtraction in words, such as "lamer − gigpo"."""
        return f"{self.ours} − {self.theirs}"

    @property
    def seeds_text(self) -> str:
        """The number of seeds, or both numbers if the arms differ in it."""
        ours, theirs = self.seeds
        return str(ours) if ours == theirs else f"{ours} and {theirs}"

    @property
    def verdict(self) -> str:
        """Which arm is better after the last attempt, if the interval excludes 0."""
        if self.last is None:
            return "Cannot be compared"
        if not (self.last.low > 0 or self.last.high < 0):
            return "No clear difference"
        better = self.ours if self.last.mean > 0 else self.theirs
        if self.covers_seeds:
            return f"{better} is better"
        return f"{better} is better, but an arm has only one seed"


class Comparison(_Part):
    """What a study has found. A table is a list of rows of text, of which the first is the head."""

    name: str  # the stem of the study's files
    title: str
    first: str  # the score after the first attempt, such as `pass@1`
    last: str  # the score after the last attempt
    differences: list[Difference]
    method: str  # how the differences were computed
    scores: list[list[str]]
    scripted: list[str]  # the labels of the scripted players
    notes: list[str]
    warnings: list[str]
    optima: list[list[str]]  # empty unless the study is on a probe
    optima_note: str
    figure: str  # as SVG

    def places(self, gap: Gap) -> tuple[float, ...]:
        """Returns where to draw a gap's low end, mean and high end, in percent of a bar's width.

        A difference of 0 is at 50, and all of the study's bars have the same scale.
        """
        gaps = [difference.last for difference in self.differences if difference.last]
        reach = max(max(abs(each.low), abs(each.high)) for each in gaps) or 1
        return tuple(round(50 + 50 * x / reach, 1) for x in (gap.low, gap.mean, gap.high))
