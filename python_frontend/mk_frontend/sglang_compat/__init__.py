"""Every write into SGLang, and every use of its private parts. table.md lists them.

This file holds the settings that come before SGLang's import, so it imports nothing slow.
"""

import logging
import os
import warnings

os.environ.setdefault("SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK", "1")
os.environ.setdefault("SGLANG_IS_FLASHINFER_AVAILABLE", "false")
os.environ.setdefault("SGLANG_CUDA_COREDUMP_BEFORE_CRASH", "0")
os.environ.setdefault("SGLANG_PYSPY_DUMP_BEFORE_CRASH", "0")

# These warnings are about kernels that we do not use, and about how SGLang uses FastAPI.
warnings.filterwarnings("ignore", category=UserWarning, module=r"sglang\.")
warnings.filterwarnings("ignore", message="Duplicate Operation ID")
warnings.filterwarnings("ignore", message="ORJSONResponse is deprecated")
# A user cannot act on these lines: SGLang repairs the tokenizer itself, and we set the file limit.
logging.getLogger("sglang.srt.utils.common").addFilter(
    lambda line: not any(words in str(line.msg) for words in ("Fixing v5 tokenizer", "RLIMIT"))
)
# These loggers describe SGLang's own scheduler, or routes that we refuse.
for _name in ("arg_groups", "entrypoints.engine", "entrypoints.openai.serving_rerank", "plugins"):
    logging.getLogger(f"sglang.srt.{_name}").setLevel(logging.ERROR)
logging.getLogger("sglang.srt.mem_cache").setLevel(logging.WARNING)
