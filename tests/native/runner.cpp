// Runs the kernels in a process of their own, which may be emulated or sanitised. libraries.py talks to it.
//
// A request on standard input is the kernel's name, some blocks of memory and the arguments. The answer is the
// status, the message and the blocks. Each block is allocated on its own, so a sanitiser sees any access beyond it.
#include <cstdint>
#include <cstdio>
#include <iostream>
#include <string>
#include <vector>

#include "interface.h"

template <class Value>
Value read() {
  Value value{};
  std::cin.read(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

std::vector<char> read_block() {
  std::vector<char> block(read<std::int64_t>());
  std::cin.read(block.data(), block.size());
  return block;
}

int main() {
  std::ios::sync_with_stdio(false);
  while (std::cin.peek() != std::char_traits<char>::eof()) {
    const std::vector<char> kernel = read_block();
    std::vector<std::vector<char>> blocks(read<std::int64_t>());
    for (std::vector<char>& block : blocks) block = read_block();
    std::vector<Argument> arguments(read<std::int64_t>());
    for (Argument& argument : arguments) {
      std::snprintf(argument.name, sizeof argument.name, "%s", read_block().data());
      const std::int64_t block = read<std::int64_t>(), offset = read<std::int64_t>();
      argument.data = block < 0 ? nullptr : blocks[block].data() + offset;
      argument.number = read<double>();
    }

    char message[256] = {};
    std::cout.put(
        char(attnlayers_run(kernel.data(), arguments.data(), int(arguments.size()), nullptr, message, sizeof message)));
    std::cout.write(message, sizeof message);
    for (const std::vector<char>& block : blocks) std::cout.write(block.data(), block.size());
    std::cout.flush();
  }
}
