from jaxrl_transfer.runtime import tune_cpu

tune_cpu()
