"""A program in SGLang's frontend language: python examples/sgl_program.py [URL]"""

import sys

import sglang as sgl


@sgl.function
def describe(s, country):
    s += f"The capital of {country} is" + sgl.select("city", [" Cairo", " Paris", " Tokyo"])
    s += ". It was founded in the year " + sgl.gen("year", regex=r"[0-9]{3,4}")
    s += ", and it is known for" + sgl.gen("sights", max_tokens=16, stop=".")


def main(url: str = "http://127.0.0.1:30000") -> None:
    countries = [{"country": "France"}, {"country": "Japan"}]
    for state in describe.run_batch(countries, temperature=0, backend=sgl.RuntimeEndpoint(url)):
        print(state.text())


if __name__ == "__main__":
    main(*sys.argv[1:])
