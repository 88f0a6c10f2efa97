"""FP32 log-probs in TRL's trainers."""

from halfwide.integrations.trl import head
from halfwide.integrations.trl.patches import restore_trl, use_fp32_logprobs

__all__ = ["restore_trl", "use_fp32_logprobs"]

# A model that was pickled when this package was one module refers to these two by its name.
_forward = head._forward
_Settings = head.Settings
