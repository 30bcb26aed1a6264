"""The kernel beside transformers in float32 and in BF16, on the same weights, KV and routing."""

import torch

from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.megakernel.tools.synthetic import load_batch, only_experts, place_drafts
from mk_runtime.models.quantization.fp8_rows import FP8
from mk_runtime.sizes import MAX_COLUMNS
from support.emulator import aligned
from support.kernel_rig import Rig, relative_errors


class Bench:
    def __init__(self, config, lengths, steps, device="cuda:0", fp8_kv=False, **options):
        self.rig = rig = Rig(config, lengths, steps, device=device, fp8_kv=fp8_kv)
        exact = [rig.transformers(index, torch.float32) for index in range(len(lengths))]
        self.logits, self.router_logits = map(torch.stack, zip(*exact, strict=True))
        self.experts = self.router_logits.topk(rig.geometry.top_k).indices
        self.bf16_errors = torch.stack(
            [
                relative_errors(rig.transformers(index, torch.bfloat16, experts)[0], logits)
                for index, (logits, experts) in enumerate(
                    zip(self.logits, self.experts, strict=True)
                )
            ]
        )
        del exact
        if not fp8_kv:
            rig.drop_models()
        shape = len(rig.spec.layers), MAX_COLUMNS, rig.geometry.expert_count
        self.allowed = rig.tokens.new_ones(shape, dtype=torch.bool)
        weights = aligned(rig.weights) if device == "cpu" else rig.weights
        self.kernel = Megakernel(
            rig.spec, weights, rig.pools, rig.max_context, allowed_experts=self.allowed, **options
        )

    def decode(self, sequences, steps, forced_layers=None):
        """Yields each step's logits of the live columns. A sequence of None is an idle column."""
        rig, kernel = self.rig, self.kernel
        columns = [column for column, index in enumerate(sequences) if index is not None]
        live = [sequences[column] for column in columns]
        rig.forget_new_tokens(live)
        load_batch(
            kernel.state,
            [None if i is None else rig.contexts[i] for i in sequences],
            kernel.journals,
        )
        self.allowed.fill_(True)
        for step in range(steps):
            kernel.tokens[columns] = rig.tokens[live, step].int()
            allowed = only_experts(self.experts[live, step, :forced_layers], self.allowed.shape[2])
            self.allowed[:forced_layers, columns] = allowed.transpose(0, 1)
            kernel.logits.fill_(torch.nan)
            kernel.launch(len(sequences))
            kernel.synchronize()
            yield kernel.logits[columns]
            kernel.positions[columns] += 1

    def expect_stored_kv(self, sequences, steps):
        """The least error can move a key by a whole step of FP8, so both references are run again
        on the keys and values that the kernel stored."""
        if not self.rig.geometry.fp8_kv:
            return
        for index, stored in zip(sequences, steps, strict=True):
            self.logits[index], in_bf16 = (
                self.rig.transformers(index, dtype, self.experts[index], stored)[0]
                for dtype in (torch.float32, torch.bfloat16)
            )
            self.bf16_errors[index] = relative_errors(in_bf16, self.logits[index])

    def assert_accurate(self, sequences, steps):
        live = [index for index in sequences if index is not None]
        logits = torch.stack([*self.decode(sequences, steps)], 1)
        self.expect_stored_kv(live, [steps] * len(live))
        errors = relative_errors(logits, self.logits[live, :steps])
        allowed = self.bf16_errors[live, :steps]
        print(f"relative error {errors.mean():.5f}; transformers in BF16 {allowed.mean():.5f}")
        assert (errors.mean(1) <= 1.5 * allowed.mean(1)).all()
        assert (errors.amax(1) <= 1.5 * allowed.amax(1)).all()

    def assert_drafts_accurate(self, sequences, lengths, steps):
        """Row i verifies `lengths[i]` positions a step, of which all but the last are kept.

        That one is given a wrong token, so the next step must replace its KV.
        """
        rig, kernel, rows = self.rig, self.kernel, len(sequences)
        rig.forget_new_tokens(sequences)
        load_batch(kernel.state, [rig.contexts[index] for index in sequences], kernel.journals)
        results, done = [], [0] * rows
        for _ in range(steps):
            place_drafts(kernel.state, lengths)
            kernel.tokens.fill_(5)
            self.allowed.fill_(True)
            kept = [max(1, length - 1) for length in lengths]
            places = [(row, draft_index) for row in range(rows) for draft_index in range(kept[row])]
            columns = [row + draft_index * rows for row, draft_index in places]
            at = [sequences[row] for row, _ in places], [done[row] + n for row, n in places]
            kernel.tokens[columns] = rig.tokens[at].int()
            forced = only_experts(self.experts[at], self.allowed.shape[2])
            self.allowed[:, columns] = forced.transpose(0, 1)
            kernel.logits.fill_(torch.nan)
            kernel.launch(rows, max(lengths))
            kernel.synchronize()
            results.append((at, kernel.logits[columns]))
            kernel.positions[:rows] += kernel.positions.new_tensor(kept)
            done = [before + more for before, more in zip(done, kept, strict=True)]
        self.expect_stored_kv(sequences, done)
        errors = torch.cat([relative_errors(logits, self.logits[at]) for at, logits in results])
        allowed = torch.cat([self.bf16_errors[at] for at, _ in results])
        print(f"relative error {errors.mean():.5f}; transformers in BF16 {allowed.mean():.5f}")
        assert errors.mean() <= 1.5 * allowed.mean()
        assert errors.max() <= 1.5 * allowed.max()

    def assert_stored_values_saturate(self):
        """On a context of one token, whose attention output is its own value, as rounded."""
        rig, state, mixer = self.rig, self.kernel.state, self.rig.geometry.attention
        sequence = [context.length for context in rig.contexts].index(0)
        scales = rig.weights.layers[-1].kv_scales
        usual = scales.clone()
        scales.copy_(torch.tensor([1e-40, 0.003]))
        logits = next(self.decode([sequence], 1))
        scales.copy_(usual)
        assert logits.isfinite().all()
        last = len(rig.spec.layers) - 1
        page = rig.contexts[sequence].pages[rig.pools.place(last)[0]][0]
        keys, values = (plane[page, :, 0].float() for plane in rig.pools.layer(last))
        projected = state.qkv[0].view(mixer.kv_heads, -1, mixer.head_size)[:, -1].float()
        expected = (projected / scales.new_tensor(0.003)).clamp(-448, 448).to(FP8).float()
        assert torch.equal(values, expected) and 0.05 < (values.abs() == 448).float().mean() < 0.5
        assert (keys.abs() == 448).all()  # Most quotients are infinite.
        attended = state.attended[0].view(mixer.kv_heads, -1, mixer.head_size)
        assert relative_errors(attended.float(), values[:, None] * 0.003).max() < 0.004

    def assert_nans_stay_in_their_column(self, sequences):
        """The second of three sequences gets a page of NaN keys, and so takes other experts."""
        # In FP8, narrow experts share slots in pairs, so other columns move the order of a sum.
        exact = not self.rig.spec.layers[-1].formats
        forced_layers = 0 if exact else None
        healthy = next(self.decode(sequences, 1, forced_layers))
        page = self.rig.pools.layer(0)[0][self.rig.contexts[sequences[1]].pages[0][0]]
        saved = page.clone()
        page.fill_(torch.nan)
        logits = next(self.decode(sequences, 1, forced_layers))
        page.copy_(saved)
        assert logits[1].isnan().all()
        assert (relative_errors(logits, healthy)[[0, 2]] <= (0 if exact else 0.01)).all()

    def assert_repeats(self, batch):
        first, second = (
            torch.stack([*self.decode(range(batch), 3, forced_layers=0)]) for _ in range(2)
        )
        assert torch.equal(first, second)

    def assert_top_experts(self, batch, layer, steps):
        for step, _ in enumerate(self.decode(range(batch), steps, forced_layers=layer)):
            chosen = self.kernel.state.chosen_experts[layer, :batch].long()
            exact = self.router_logits[:batch, step, layer]
            assert (chosen.sort().values.diff() > 0).all()
            # The logits have unit variance. Only near-ties may swap.
            assert (exact.gather(1, chosen) - exact.topk(chosen.shape[1]).values).abs().max() < 0.03
