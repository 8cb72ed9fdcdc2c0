// ops.attention, on channels-last maps.
#include "attention.h"
#include "kernels.h"

void attention_forward(const Call& call) {
  constexpr Index kQueriesInTask = 1024;  // a larger group, such as a whole image, is shared among the workers
  const Index heads = call.integer("heads"), head_width = call.integer("head_width"), channels = heads * head_width;
  const Maps q(call, "q"), k(call, "k"), v(call, "v"), out(call, "out"), log_totals(call, "log_totals");
  const Neighbourhood neighbourhood(call);
  const BiasTable bias(call, "table", neighbourhood, heads);
  const Index parts = divide_up(neighbourhood.most_queries(), kQueriesInTask);
  const Index most_queries = std::min(neighbourhood.most_queries(), kQueriesInTask);

  Tasks tasks(call.integer("batch") * neighbourhood.groups_per_sample() * parts);
  call.run([&](int) {
    GroupAttention attention(heads, head_width, call.real("scale"), bias, call.bf16);
    const Buffer queries(channels, most_queries), totals(heads, most_queries);
    const Buffer keys(channels, neighbourhood.most_keys()), values(channels, neighbourhood.most_keys());
    Group group;
    for (Index task, loaded = -1; tasks.take(task);) {
      if (task / parts != loaded) {
        loaded = task / parts;
        neighbourhood.fill(loaded, group);
        load_tokens(k.tokens(group.sample).at(group.keys.data()), group.keys.size(), channels, keys);
        load_tokens(v.tokens(group.sample).at(group.keys.data()), group.keys.size(), channels, values);
      }
      const Index first = task % parts * kQueriesInTask;
      const Index count = std::min(kQueriesInTask, Index(group.queries.size()) - first);
      if (count <= 0) continue;  // the border has cut this tile
      const Index* positions = group.queries.data() + first;
      load_tokens(q.tokens(group.sample).at(positions), count, channels, queries);
      attention.attend(group, first, count, {queries, keys, values, queries, totals});
      store_tokens(queries, count, channels, out.tokens(group.sample).at(positions));
      store_tokens(totals, count, heads, log_totals.tokens(group.sample).at(positions));
    }
  });
}
