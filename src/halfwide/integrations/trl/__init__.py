"""FP32 log-probs in TRL's trainers."""

from halfwide.integrations.trl import head
from halfwide.integrations.trl.patches import restore_trl, use_fp32_logprobs

__all__ = ["restore_trl", "use_fp32_logprobs"]

# A pickled model may refer to these by this module's name.
_forward = head._forward
_Settings = head.Settings
