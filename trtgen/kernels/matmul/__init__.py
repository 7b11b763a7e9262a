"""The matmuls that TensorRT does not run: quantized weights, and mixture-of-experts (MoE) layers.

    quantized_moe_matmul.py   the Triton kernel for both
    dequantize.py             its conversion of codes to floats
    nvfp4.py                  its loops for NVFP4
    moe_routing.py            the Triton kernel that picks each token's top-k experts
    tiling.py, planner.py     the tile sizes, and the launches that use them
    w8a8.py, w8a8_planner.py  the kernels and launches for 8-bit activations
    reference.py              the same results in NumPy

Only the process that compiles the kernels imports the Triton modules.
"""
