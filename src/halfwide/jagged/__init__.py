"""Moving jagged batches, as TorchRec does around its collectives. These serve `provide_fbgemm_gpu`."""
