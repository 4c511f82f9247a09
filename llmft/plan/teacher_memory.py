"""What a teacher adds to a rank's memory and traffic. It runs only forward, so it is counted, and not traced."""

from llmft.builder.model import PreparedModel
from llmft.builder.sizing import KEPT_WIDTHS
from llmft.model.forward.head import chunk_rows
from llmft.placement import Placement
from llmft.plan.ledger import Ledger
from llmft.plan.weight_memory import ROOT, Sharded, local_elements

# Of a chunk, in fp32: each model's log-probabilities, and the steps of the divergence and its gradient.
_LOGIT_COPIES = 6


def replay_teacher(model: PreparedModel, placement: Placement, is_gpu: bool, tokens: int, microbatches: int) -> Ledger:
    ledger, (stage,), config = Ledger(), placement.stages, model.spec.base.config.get_text_config()
    on_host = is_gpu and placement.fsdp is not None and placement.fsdp.offloads
    sizes = (local_elements(p, placement.degrees.shard) * p.element_size() for p in model.scorer.parameters())
    ledger.add("weights", sum(sizes), on_host)
    width = tokens * config.hidden_size * placement.dtype.itemsize
    logits = 4 * _LOGIT_COPIES * min(tokens, chunk_rows(config.vocab_size, placement.dtype)) * config.vocab_size
    activations = max(KEPT_WIDTHS * width // placement.degrees.tensor, 2 * width + logits)
    ledger.add("activations", activations)
    if placement.fsdp:
        weights = Sharded(ledger, model, stage, placement.fsdp, placement.degrees, on_host)
        for _ in range(microbatches):
            weights.before_forward(ROOT)
            for block in stage.blocks:
                weights.before_forward(block)
                weights.after_forward(block)
            weights.after_forward(ROOT)
    return ledger
