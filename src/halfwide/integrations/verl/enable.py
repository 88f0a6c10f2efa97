"""Importing this calls `use_fp32_logprobs()`. Name it in verl's `model.external_lib`, which each worker imports."""

from halfwide.integrations.verl import use_fp32_logprobs

use_fp32_logprobs()
