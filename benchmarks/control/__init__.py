"""Whether the control path is fast enough for GPUs: the gateway and the scheduler, with no model behind them."""
