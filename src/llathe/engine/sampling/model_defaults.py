"""The sampling options that a model's publisher recommends, from its `general.sampling.*` keys."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from llathe.engine.options import Options, only_samplers
from llathe.errors import RequestError
from llathe.formats.config import SAMPLING_PREFIX
from llathe.formats.fields import Fields

_OPTIONS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}


def model_defaults(metadata: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Valid options by name, and a note for each value that is not: advice never stops a load."""
    fields, defaults, notes = Fields(metadata, "the model", SAMPLING_PREFIX), {}, []
    for key, name in _OPTIONS.items():
        if key in fields:
            try:
                value = getattr(Options.parse({name: fields.get(key)}), name)
            except RequestError as error:
                notes.append(f"the model's own {name} is ignored: {error}")
            else:
                # A file stores 0.6 as 0.60000002, which should draw what a request's 0.6 does.
                defaults[name] = value if isinstance(value, int) else _shortest(value)
    if isinstance(sequence := metadata.get(SAMPLING_PREFIX + "sequence"), str) and sequence:
        left_out = only_samplers(sequence.split(";")).items()
        defaults |= {n: x for n, x in left_out if x != defaults.get(n, getattr(Options, n))}
    return defaults, tuple(notes)


def _shortest(value: float) -> float:
    return float(str(np.float32(value))) if abs(value) < 1e38 else value
