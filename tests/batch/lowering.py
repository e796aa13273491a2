import re

import jax


def assert_lowers_for_gpu_and_tpu(function, *arguments, min_product_count):
    """Check for no host callback, no LAPACK call, and matrix products of full precision under any default."""

    def run_at_low_precision(*arguments):
        with jax.default_matmul_precision("bfloat16"):
            return function(*arguments)

    exported = jax.export.export(jax.jit(run_at_low_precision), platforms=["cuda", "tpu"])(*arguments)
    text = exported.mlir_module()
    targets = set(re.findall(r"custom_call @(\w+)", text))
    assert targets and not [name for name in targets if re.search("callback|lapack", name)]
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) > min_product_count and all("HIGHEST" in line for line in products)
