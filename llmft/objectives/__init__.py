"""What training minimises. Each objective is one file, which holds its recipe keys, its kind of row and its loss."""

from llmft.objectives.base import Objective
from llmft.objectives.classify import Classify
from llmft.objectives.distill import Distill
from llmft.objectives.dpo import Dpo
from llmft.objectives.grpo import Grpo
from llmft.objectives.kto import Kto
from llmft.objectives.orpo import Orpo
from llmft.objectives.reward import Reward
from llmft.objectives.sft import Sft
from llmft.objectives.simpo import Simpo

OBJECTIVES: tuple[type[Objective], ...] = (Sft, Dpo, Simpo, Orpo, Kto, Distill, Grpo, Classify, Reward)
"""The first is the default."""
