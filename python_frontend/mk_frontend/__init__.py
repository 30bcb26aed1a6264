"""SGLang's server, joined to a scheduler that sees only plain typed messages."""

import mk_frontend.sglang_compat  # noqa: F401  (It sets what SGLang reads as it is imported.)
