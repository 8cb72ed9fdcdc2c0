#include "interface.h"

#include <cstdio>
#include <map>
#include <new>
#include <stdexcept>

#include "kernels.h"

int attnlayers_has_interface(int version) { return version == kInterfaceVersion; }

int attnlayers_run(const char* kernel, const Argument* arguments, int count, ParallelFunction parallel, char* message,
                   int message_size) {
  try {
    static const std::map<std::string, void (*)(const Call&)> kKernels = {
        {"attention_forward", attention_forward},
        {"attention_backward", attention_backward},
        {"additive_forward", additive_forward},
        {"additive_backward", additive_backward},
        {"linear_attention_forward", linear_attention_forward},
        {"linear_attention_backward", linear_attention_backward},
        {"linear_attention_second", linear_attention_second},
        {"shift_channels", shift_channels},
        {"mlaab_forward", mlaab_forward},
        {"mlaab_backward", mlaab_backward},
        {"hat_block", hat_block},
        {"convolution", convolution},
        {"atd_dictionary", atd_dictionary},
        {"atd_windows", atd_windows},
        {"atd_categories", atd_categories},
        {"atd_feed_forward", atd_feed_forward},
        {"atd_pool", atd_pool},
    };
    kKernels.at(kernel)(Call(arguments, count, parallel));
    return kDone;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  } catch (const std::exception& error) {
    std::snprintf(message, message_size, "%s", error.what());
    return dynamic_cast<const std::out_of_range*>(&error) ? kBadIndex : kFailed;
  }
}
