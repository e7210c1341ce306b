"""The shape of a batch norm."""

from torchplan.nouns.problem import Problem


class BatchNormProblem(Problem, frozen=True, kw_only=True):
    """The operands are input, weight, bias, running_mean, running_var, momentum and eps."""

    training: bool  # it normalises by the batch's own statistics
    affine: bool = True  # it has both a weight and a bias
    tracks: bool = True  # it has running statistics
    mixed: bool = False  # those are float32 beside a 16-bit input

    def is_valid(self) -> bool:
        return len(self.input) >= 2 and (self.training or self.tracks) and super().is_valid()

    def details(self) -> str:
        return "training" if self.training else ""
