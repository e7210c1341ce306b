"""Times runtimes in turn, so that a slow spell of the machine hits them all."""

import statistics
import time
from collections.abc import Callable, Mapping

_PAUSE, _MOST_PAUSES = 0.02, 15


def _wait_for_quiet() -> None:
    """Until the last runtime's threads stop spinning. ONNX Runtime's go on for about 50 ms."""
    for _ in range(_MOST_PAUSES):
        used = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - used < _PAUSE / 10:
            return


def interleaved(
    contenders: Mapping[str, Callable[[], object]], rounds: int, seconds: float
) -> dict[str, float]:
    """Each one's median seconds for a call. In every round each gets a turn of about `seconds`."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            _wait_for_quiet()
            call()  # brings back its threads and its memory
            turn: list[float] = []
            while len(turn) < 3 or sum(turn) < seconds:
                start = time.perf_counter()
                call()
                turn.append(time.perf_counter() - start)
            samples[name].append(statistics.median(turn))
    return {name: statistics.median(times) for name, times in samples.items()}
