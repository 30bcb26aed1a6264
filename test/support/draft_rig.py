"""A random target and draft model on the megakernel, beside the latter in transformers' layers."""

import random
from array import array
from contextlib import closing

import torch

from mk_runtime.cache.draft_pools import allocate_shared_pools
from mk_runtime.cache.states import SequenceState
from mk_runtime.decode.device import CudaDevice
from mk_runtime.decode.interface import Row
from mk_runtime.decode.threaded import ThreadedDecoder
from mk_runtime.forward.model import Chunk, Forward
from mk_runtime.megakernel.drafting import Drafting
from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.drafts import qwen_mtp
from mk_runtime.models.drafts.config import read_draft_spec
from mk_runtime.models.drafts.mtp_weights import dummy_mtp_weights, mtp_places
from mk_runtime.models.drafts.weights import load_draft_weights
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.sampling.params import Sampling
from mk_runtime.sizes import pages_for
from mk_runtime.speculative.draft_model import DraftModel
from support.draft_jobs import random_head
from support.mtp_jobs import MtpLayer

ROWS, POSITIONS = 2, 4


def eagle_rig(config, head_config, folder, kv_dtype, device):
    spec = spec_from_config(config)
    weights, head = dummy_weights(spec, torch.bfloat16, device), random_head(head_config)
    # The token must matter as much as the hidden state does.
    head.model.fc.weight[:, : spec.hidden_size] /= weights.embedding[:8].float().std().item()
    head.save(folder)
    draft = read_draft_spec(folder, spec)
    own = load_draft_weights(folder, draft, weights)
    return DraftRig(spec, weights, draft, own, head.to(device), kv_dtype)


def mtp_rig(config, kv_dtype, device):
    from transformers import AutoConfig

    spec = spec_from_config(config)
    weights, draft = dummy_weights(spec, torch.bfloat16, device), qwen_mtp.describe(spec)
    own = dummy_mtp_weights(draft, weights)
    settings = {name: each for name, each in config.items() if name != "quantization_config"}
    with torch.device(device):
        head = MtpLayer(AutoConfig.for_model(**settings))
    places = mtp_places(draft, own, head.state_dict())
    head.load_state_dict({name: place.dequantised() for name, place in places.items()})
    return DraftRig(spec, weights, draft, own, head, kv_dtype)


class DraftRig:
    """Each row has pages of its own. So has the forward pass, to compute what the rows should."""

    def __init__(self, spec, weights, draft, own, head, kv_dtype):
        self.spec, self.weights, self.head = spec, weights, head
        self.window = spec.window or 100
        """Without one, a length past the first page."""
        context, device = self.window + 128, weights.embedding.device
        self._row_pages, self._states = pages_for(context), {}
        pages = [(ROWS + 1) * self._row_pages + 1] * 2
        pools = allocate_shared_pools(spec, draft, pages, kv_dtype, torch.bfloat16, device)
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
            drafting=Drafting.of(draft, own),
            page_tables=self.target.page_tables,
        )

    def decoder(self, simulated_length=None):
        device = CudaDevice(self.target, self.drafter, simulated_length)
        return closing(ThreadedDecoder(device, self.target.journals))

    def prompt(self, length):
        return random.Random(length).choices(range(self.spec.vocab_size), k=length)

    def tables(self, index):
        return [list(range(1 + index * self._row_pages, 1 + (index + 1) * self._row_pages))] * 2

    def prefill(self, index, tokens):
        self._states[index] = SequenceState(slot=index + 1)
        chunk = Chunk(tokens, 0, self.tables(index), state=self._states[index])
        self.model.follow([chunk], [self.forward.hidden([chunk])])

    def row(self, index, tokens, remaining, masked=False, **sampling):
        """All its tokens but the last must be in its pages."""
        start = tokens[-1], len(tokens) - 1, remaining, frozenset(), Sampling(**sampling)
        rest = self.tables(index), None, masked, array("q", tokens)
        return Row(*start, *rest, uses_draft_model=True, state=self._states[index])

    def hidden(self, tokens):
        return self.forward.hidden([Chunk(tokens, 0, self.tables(ROWS), state=SequenceState())])

    @torch.no_grad()
    def reference(self, tokens, hidden):
        """The head's logits after `tokens`. Where the target's `hidden` ends, it uses its own."""
        embedded, hidden = self.weights.embedding[tokens[1:]].float(), hidden.float()
        for count in range(len(hidden), len(tokens)):
            last = self.head(embedded[None, :count], hidden[None])[0, -1:]
            hidden = torch.cat([hidden, last])
        return self.weights.head.float() @ last[0] * self.spec.logit_scale
