build_forward = build_update = build_sample_grad = None
