import re

from mk_frontend.options import Options
from support.checkpoints import small_checkpoint
from support.scripted_link import serve


def test_a_server_that_drafts_times_a_step_of_each_width(caplog):
    caplog.set_level("INFO")
    folder = str(small_checkpoint())
    serve(Options(folder, device="cpu", max_total_tokens=512, speculative_algorithm="NGRAM"))
    _, _, listed = caplog.text.partition("Milliseconds a step, by its positions:")
    times = re.findall(r"(\d+): (\d+\.\d)", listed.splitlines()[0])
    assert [int(width) for width, _ in times] == [1, 2, 4, 8, 16, 32]
    assert all(float(milliseconds) > 0 for _, milliseconds in times)
