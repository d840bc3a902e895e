"""The three passes by FFT, for `algorithm="fft"` and `"fastest"`."""
