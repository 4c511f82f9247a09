"""What the fork server imports once for all ranks. None of llmft is here, so each run imports it as a user's does."""

import datasets  # noqa: F401
import peft  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM, PreTrainedTokenizerFast  # noqa: F401
import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401
