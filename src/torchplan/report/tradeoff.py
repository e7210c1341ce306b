"""Speed against error under max_error, as a chart for the page."""

import html
import math

from torchplan.nouns.choice import ErrorBound

_WIDTH, _HEIGHT = 640, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 620, 24, 200
_LEAST_ERROR = 1e-6  # the axis is logarithmic


def render(bound: ErrorBound | None) -> str:
    if not (bound and bound.curve):
        return ""
    chosen = [] if bound.error is None else [(bound.error, bound.gain)]
    errors = [bound.max_error, *(error for error, _ in (*bound.curve, *chosen))]
    powers = [math.log10(max(it, _LEAST_ERROR)) for it in errors]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    most = max(1.5, *(math.ceil(2 * gain) / 2 for _, gain in (*bound.curve, *chosen)))

    def x(error: float) -> float:
        share = (math.log10(max(error, _LEAST_ERROR)) - low) / (high - low)
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def y(gain: float) -> float:
        return round(_BOTTOM - (max(gain, 1) - 1) / (most - 1) * (_BOTTOM - _TOP), 1)

    def point(error: float, gain: float, style: str, radius: int) -> str:
        place = f'cx="{x(error)}" cy="{y(gain)}" r="{radius}"'
        return f'<circle class="{style}" {place}><title>{gain:.2f}x at {error:.2g}</title></circle>'

    def label(across: float, down: float, text: str, anchor: str = "middle") -> str:
        return f'<text x="{across}" y="{down}" text-anchor="{anchor}">{html.escape(text)}</text>'

    limit = x(bound.max_error)
    shapes = [
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"/>',
        *(
            label(x(10.0**it), _BOTTOM + 16, f"{10.0**it:g}")
            for it in range(low, min(high, 308) + 1)
        ),
        *(label(_LEFT - 6, y(it) + 4, f"{it:g}x", "end") for it in (1, (1 + most) / 2, most)),
        label((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "error on the examples"),
        f'<line x1="{limit}" x2="{limit}" y1="{_TOP}" y2="{_BOTTOM}"/>',
        label(limit, _TOP - 8, "max_error"),
        *(point(*it, "tried", 4) for it in bound.curve),
        *(point(*it, "picked", 6) + label(x(it[0]), y(it[1]) - 11, "chosen") for it in chosen),
    ]
    return (
        '<h2>Speed against error</h2><p class="quiet">Each point is a plan that tuning tried. Its '
        "speed is over full precision, by the layers' own times.</p>"
        f'<svg id="tradeoff" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="Speed against error">{"".join(shapes)}</svg>'
    )
