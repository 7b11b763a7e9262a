"""Running an export: a user's own ONNX file or TensorRT engine, which has attention built in.

    past, present   its KV cache as an input and as an output, as in `past_key_values`
    shape           one fixed size of its inputs: the rows, the new tokens and the past's length
    pass            one run of the export in one shape; a step may need several
    mode            how it is called: with a padded and masked past, or one of the exact length

Nothing in an export says which modes it allows, so probe.py finds that out by experiment.
"""
