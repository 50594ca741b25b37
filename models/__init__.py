"""The detectors, their calibration and the model folder."""
