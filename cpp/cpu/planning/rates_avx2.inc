{"channels", kFprop, {1, 1, 1, 1, 1}},
