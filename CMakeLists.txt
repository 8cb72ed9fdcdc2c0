# Builds the CPU kernels: one shared library for each instruction set, which Python chooses from at run time.
# They link neither Python nor PyTorch. Without a suitable compiler nothing is built, and the package still installs.
cmake_minimum_required(VERSION 3.20)
project(attnlayers LANGUAGES NONE)

option(ATTNLAYERS_WERROR "Treat compiler warnings as errors" OFF)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found, so the native CPU kernels are left out.")
  return()
endif()
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC OR (WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"))
  # They use GNU vector types. On Windows, GCC does not align those on the stack.
  message(WARNING "The native CPU kernels need clang++, or g++ outside Windows, so they are left out.")
  return()
endif()

include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)
set(native attnlayers/ops/backends/native)
file(GLOB sources CONFIGURE_DEPENDS ${native}/csrc/*.cpp)

# Builds one library, if these flags make the compiler define `macro`.
function(add_instruction_set name macro)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("#ifndef ${macro}\n#error\n#endif\nint main() {}" can_target_${name})
  if(NOT can_target_${name})
    return()
  endif()
  add_library(${name} MODULE ${sources})
  set_target_properties(
    ${name} PROPERTIES PREFIX "kernels-" CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden
  )
  target_compile_options(
    ${name} PRIVATE ${ARGN} -ffp-contract=fast -fno-math-errno -Wall -Wextra $<$<BOOL:${ATTNLAYERS_WERROR}>:-Werror>
  )
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION ${native})
endfunction()

set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
add_instruction_set(avx2 __AVX2__ -mavx2 -mfma)
add_instruction_set(avx512 __AVX512F__ ${avx512})
add_instruction_set(avx512_bf16 __AVX512BF16__ ${avx512} -mavx512bf16)
add_instruction_set(amx __AVX512BF16__ ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
add_instruction_set(neon __aarch64__)
