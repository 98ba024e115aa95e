"""Loads the weights of a checkpoint that the transformers Trainer passes over.

`save_pretrained` gives the weights of some models, such as Qwen2-VL and LLaVA, the names that they
have on the Hub. The Trainer loads a checkpoint by the model's own names, and only logs those that
it misses. A resumed run would thus go on from its initial weights.
"""

from functools import reduce
from typing import Any

import torch
import transformers


def load_renamed(model: Any, checkpoint: str, result: Any) -> Any:
    """Takes what `load_state_dict` returned, and gives the same for the keys that still differ."""
    is_renamed = getattr(result, "missing_keys", None) and result.unexpected_keys
    if not (is_renamed and isinstance(model, transformers.PreTrainedModel)):
        return result
    widest = reduce(torch.promote_types, (weight.dtype for weight in model.parameters()))
    load: Any = type(model).from_pretrained
    saved, report = load(checkpoint, dtype=widest, output_loading_info=True)
    missing = set(report["missing_keys"])  # which `saved` has drawn at random
    weights = {name: value for name, value in saved.state_dict().items() if name not in missing}
    result = model.load_state_dict(weights, strict=False)
    result.unexpected_keys.extend(report["unexpected_keys"])
    return result
