"""A random target and EAGLE head on the megakernel, beside that head in transformers' layers."""

import random
from array import array
from contextlib import closing

import torch

from mk_runtime.cache.draft_pools import allocate_shared_pools
from mk_runtime.decode.device import CudaDevice
from mk_runtime.decode.interface import Row
from mk_runtime.decode.threaded import ThreadedDecoder
from mk_runtime.forward.model import Chunk, Forward
from mk_runtime.megakernel.drafting import Drafting
from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.drafts.config import read_draft_spec
from mk_runtime.models.drafts.weights import load_draft_weights
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.sampling.params import Sampling
from mk_runtime.sizes import pages_for
from mk_runtime.speculative.draft_model import DraftModel
from support.draft_jobs import random_head

ROWS, POSITIONS = 2, 4


class DraftRig:
    """Each row has pages of its own. So has the forward pass, to compute what the rows should."""

    def __init__(self, config, head_config, folder, kv_dtype, device):
        self.spec, self.device = spec_from_config(config), torch.device(device)
        self.weights = dummy_weights(self.spec, torch.bfloat16, self.device)
        self.head = random_head(head_config)
        # The token must matter as much as the hidden state does.
        spread = self.weights.embedding[:8].float().std().item()
        self.head.model.fc.weight[:, : self.spec.hidden_size] /= spread
        self.head.save(folder)
        self.head.to(self.device)

        draft, context = read_draft_spec(folder, self.spec), self.spec.window + 128
        self._row_pages = pages_for(context)
        pages = [(ROWS + 1) * self._row_pages + 1] * 2
        pools = allocate_shared_pools(
            self.spec, draft, pages, kv_dtype, torch.bfloat16, self.device
        )
        own = load_draft_weights(folder, draft, self.weights)
        self.forward = Forward(self.spec, self.weights, pools.target, plain=True)
        self.model = DraftModel(own, pools.draft, plain=True)
        sizes = context, ROWS * POSITIONS
        self.target = Megakernel(
            self.spec, self.weights, pools.target, *sizes, max_positions=POSITIONS
        )
        self.drafter = Megakernel(
            draft,
            own.model,
            pools.draft,
            *sizes,
            max_positions=POSITIONS,
            drafting=Drafting.of(own),
            page_tables=self.target.page_tables,
        )

    def decoder(self, simulated_length=None):
        return closing(ThreadedDecoder(CudaDevice(self.target, self.drafter, simulated_length)))

    def prompt(self, length):
        return random.Random(length).choices(range(self.spec.vocab_size), k=length)

    def tables(self, index):
        return [list(range(1 + index * self._row_pages, 1 + (index + 1) * self._row_pages))] * 2

    def prefill(self, index, tokens):
        chunk = Chunk(tokens, 0, self.tables(index))
        self.model.follow([chunk], [self.forward.hidden([chunk])])

    def row(self, index, tokens, remaining, masked=False, **sampling):
        """All its tokens but the last must be in its pages."""
        start = tokens[-1], len(tokens) - 1, remaining, frozenset(), Sampling(**sampling)
        history = array("q", tokens)
        return Row(*start, self.tables(index), None, masked, history, uses_draft_model=True)

    def hidden(self, tokens):
        return self.forward.hidden([Chunk(tokens, 0, self.tables(ROWS))])

    @torch.no_grad()
    def reference(self, tokens, hidden):
        """The head's logits after `tokens`. Where the target's `hidden` ends, it uses its own."""
        embedded, hidden = self.weights.embedding[tokens[1:]].float(), hidden.float()
        for count in range(len(hidden), len(tokens)):
            last = self.head(embedded[None, :count], hidden[None])[0, -1:]
            hidden = torch.cat([hidden, last])
        return self.weights.head.float() @ last[0] * self.spec.logit_scale
