"""SGLang's server, joined to a scheduler that sees only plain typed messages."""

import logging
import os
import warnings

# SGLang reads these as it is imported. Its frontend calls none of its kernels, and its crash
# dumps would leave open requests hanging for a minute.
os.environ.setdefault("SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK", "1")
os.environ.setdefault("SGLANG_IS_FLASHINFER_AVAILABLE", "false")
os.environ.setdefault("SGLANG_CUDA_COREDUMP_BEFORE_CRASH", "0")
os.environ.setdefault("SGLANG_PYSPY_DUMP_BEFORE_CRASH", "0")

# These warnings are about kernels that we do not use, and about how SGLang uses FastAPI.
warnings.filterwarnings("ignore", category=UserWarning, module=r"sglang\.")
warnings.filterwarnings("ignore", message="ORJSONResponse is deprecated")
# Nor can a user act on these: SGLang mends the tokenizer itself, and we set the file limit.
logging.getLogger("sglang.srt.utils.common").addFilter(
    lambda line: not any(words in str(line.msg) for words in ("Fixing v5 tokenizer", "RLIMIT"))
)
