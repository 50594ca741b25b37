"""Detection quality on labelled sets of captures: python -m benchmarks.detection --help"""
