"""The kernels that images need, apart from the dense layers of their encoder."""
