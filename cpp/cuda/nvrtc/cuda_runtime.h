// NVRTC declares the built-in variables and functions by itself.
#pragma once
