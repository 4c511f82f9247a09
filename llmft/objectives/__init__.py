"""What training minimises. Each objective is one file, which holds its recipe keys, its kind of row and its loss."""

from llmft.objectives.base import Objective
from llmft.objectives.dpo import Dpo
from llmft.objectives.sft import Sft
from llmft.objectives.simpo import Simpo

OBJECTIVES: tuple[type[Objective], ...] = (Sft, Dpo, Simpo)
"""The first is the default."""
