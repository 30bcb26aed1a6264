"""The kernel beside transformers in float32 and in BF16, on the same weights, KV and routing."""

import torch

from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.megakernel.tools.synthetic import load_batch, only_experts, place_drafts
from mk_runtime.sizes import MAX_COLUMNS
from support.emulator import aligned
from support.kernel_rig import Rig, relative_errors


class Bench:
    def __init__(self, config, lengths, steps, device="cuda:0", **options):
        self.rig = rig = Rig(config, lengths, steps, device=device)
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
        load_batch(kernel.state, [None if i is None else rig.contexts[i] for i in sequences])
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

    def assert_accurate(self, sequences, steps):
        live = [index for index in sequences if index is not None]
        each_step = enumerate(self.decode(sequences, steps))
        errors = torch.stack(
            [relative_errors(got, self.logits[live, i]) for i, got in each_step], 1
        )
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
        load_batch(kernel.state, [rig.contexts[index] for index in sequences])
        errors, allowed, done = [], [], [0] * rows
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
            errors.append(relative_errors(kernel.logits[columns], self.logits[at]))
            allowed.append(self.bf16_errors[at])
            kernel.positions[:rows] += kernel.positions.new_tensor(kept)
            done = [before + more for before, more in zip(done, kept, strict=True)]
        errors, allowed = torch.cat(errors), torch.cat(allowed)
        print(f"relative error {errors.mean():.5f}; transformers in BF16 {allowed.mean():.5f}")
        assert errors.mean() <= 1.5 * allowed.mean()
        assert errors.max() <= 1.5 * allowed.max()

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
