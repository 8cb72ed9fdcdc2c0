// The kernels. Each is in the file of its name, and the Python function that calls it lists its arguments.
#pragma once

#include "call.h"

void attention_forward(const Call& call);
void attention_backward(const Call& call);
void additive_forward(const Call& call);
void additive_backward(const Call& call);
void linear_attention_forward(const Call& call);
void linear_attention_backward(const Call& call);
void linear_attention_second(const Call& call);
void shift_channels(const Call& call);
void mlaab_forward(const Call& call);
void mlaab_backward(const Call& call);
void hat_block(const Call& call);
void convolution(const Call& call);
void atd_dictionary(const Call& call);
void atd_windows(const Call& call);
void atd_categories(const Call& call);
void atd_feed_forward(const Call& call);
void atd_pool(const Call& call);
