// ops.attention, on channels-last maps.
#include "attention.h"
#include "kernels.h"

void attention_forward(const Call& call) {
  constexpr Index kQueriesInTask = 1024;  // a larger group, such as a whole image, is shared among the workers
  const Heads heads = {call.integer("heads"), call.integer("key_width"), call.integer("value_width"),
                       call.real("scale")};
  const Index key_channels = heads.count * heads.key_width, value_channels = heads.count * heads.value_width;
  const Maps q(call, "q"), k(call, "k"), v(call, "v"), out(call, "out"), log_totals(call, "log_totals");
  const Neighbourhood neighbourhood(call);
  const BiasTable bias(call, "table", neighbourhood, heads.count);
  const Index parts = divide_up(neighbourhood.most_queries(), kQueriesInTask);
  const Index most_queries = std::min(neighbourhood.most_queries(), kQueriesInTask);
  const Index all_parts = call.integer("batch") * neighbourhood.groups_per_sample() * parts;
  // Neighbouring groups share keys and cache lines, so small ones stay together, as long as every thread has work.
  const Index run = std::max<Index>(1, std::min(kQueriesInTask / most_queries, all_parts / (8 * call.threads)));

  Tasks tasks(divide_up(all_parts, run));
  call.run([&](int) {
    GroupAttention attention(heads, bias, most_queries, call.bf16);
    const Buffer queries(key_channels, most_queries), results(value_channels, most_queries),
        totals(heads.count, most_queries);
    const Buffer keys(key_channels, neighbourhood.most_keys()), values(value_channels, neighbourhood.most_keys());
    Group group;
    Index loaded = -1;
    const auto attend = [&](Index part) {
      if (part / parts != loaded) {
        loaded = part / parts;
        neighbourhood.fill(loaded, group);
        load_tokens(k.tokens(group.sample).at(group.keys.data()), group.keys.size(), key_channels, keys);
        load_tokens(v.tokens(group.sample).at(group.keys.data()), group.keys.size(), value_channels, values);
      }
      const Index first = part % parts * kQueriesInTask;
      const Index count = std::min(kQueriesInTask, Index(group.queries.size()) - first);
      if (count <= 0) return;  // this group is smaller than others
      const Index* positions = group.queries.data() + first;
      load_tokens(q.tokens(group.sample).at(positions), count, key_channels, queries);
      attention.attend(group, first, count, {queries, keys, values, results, totals});
      store_tokens(results, count, value_channels, out.tokens(group.sample).at(positions));
      store_tokens(totals, count, heads.count, log_totals.tokens(group.sample).at(positions));
    };
    for (Index task; tasks.take(task);) {
      for (Index part = task * run; part < std::min((task + 1) * run, all_parts); ++part) attend(part);
    }
  });
}
