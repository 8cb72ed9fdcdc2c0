// ops.attention, on channels-last maps.
#include "attention.h"
#include "kernels.h"

void attention_forward(const Call& call) {
  const Heads heads = {call.integer("heads"), call.integer("key_width"), call.integer("value_width"),
                       call.real("scale")};
  const Index key_channels = heads.count * heads.key_width, value_channels = heads.count * heads.value_width;
  const Neighbourhood neighbourhood(call);
  const Maps q(call, "q", key_channels), out(call, "out", value_channels), log_totals(call, "log_totals", heads.count);
  const Maps k(call, "k", key_channels, neighbourhood.key_pixels()),
      v(call, "v", value_channels, neighbourhood.key_pixels());
  const BiasTable bias(call, "table", neighbourhood, heads.count);

  // A large group, such as a whole image, is cut into parts. So is a smaller one if the threads would lack work.
  constexpr Index kQueriesInTask = 1024, kFewestQueries = 16, kTasksForEachThread = 4;
  const Index groups = call.integer("batch") * neighbourhood.groups_per_sample(),
              largest = neighbourhood.most_queries();
  const Index wanted_parts = divide_up(kTasksForEachThread * (call.threads - 1) + 1, groups);
  const Index most_queries =
      std::min({largest, kQueriesInTask, round_up(divide_up(largest, wanted_parts), kFewestQueries)});
  const Index parts = divide_up(largest, most_queries), all_parts = groups * parts;
  // Neighbouring groups share keys and cache lines, so small ones stay together, as long as every thread has work.
  const Index run = std::max<Index>(1, std::min(kQueriesInTask / most_queries, all_parts / (8 * call.threads)));

  Tasks tasks(call, divide_up(all_parts, run));
  call.run([&](int) {
    GroupAttention attention(heads, bias, most_queries, call.bf16);
    const Buffer queries(key_channels, most_queries), results(value_channels, most_queries),
        totals(heads.count, most_queries);
    const Buffer keys(neighbourhood.most_keys(), key_channels), values(neighbourhood.most_keys(), value_channels);
    Group group;
    Index loaded = -1;
    const auto attend = [&](Index part) {
      if (part / parts != loaded) {
        loaded = part / parts;
        neighbourhood.fill(loaded, group);
        copy_tokens(k.tokens(group.sample).at(group.keys.data()), group.keys.size(), key_channels, keys);
        copy_tokens(v.tokens(group.sample).at(group.keys.data()), group.keys.size(), value_channels, values);
      }
      const Index first = part % parts * most_queries;
      const Index count = std::min(most_queries, Index(group.queries.size()) - first);
      if (count <= 0) return;  // this group is smaller than others
      const Index* positions = group.queries.data() + first;
      load_tokens(q.tokens(group.sample).at(positions), count, key_channels, queries);
      attention.attend(group, first, count, {queries, keys, values, results, totals, true});
      store_tokens(results, count, value_channels, out.tokens(group.sample).at(positions));
      store_tokens(totals, count, heads.count, log_totals.tokens(group.sample).at(positions));
    };
    for (Index task; tasks.take(task);) {
      for (Index part = task * run; part < std::min((task + 1) * run, all_parts); ++part) attend(part);
    }
  });
}
