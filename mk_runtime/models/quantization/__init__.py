"""Which weight format each of a model's matrices has."""
