// Times queries in Flink, as a mini cluster in this process, over columns that are in memory.
//
// The arguments are a folder of tables as bench/rivals.py writes them, the parallelism, and the watermark's delay. Each
// line of standard input is a query. The answer is its seconds from the first row read to the last result, its number of
// rows less those that were retracted, and the sum of its last column if that is a number.

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.DoubleAdder;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.legacy.RichSinkFunction;
import org.apache.flink.streaming.api.functions.source.legacy.RichParallelSourceFunction;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.api.bridge.java.StreamTableEnvironment;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.StringData;
import org.apache.flink.table.data.TimestampData;
import org.apache.flink.table.functions.ScalarFunction;
import org.apache.flink.table.runtime.typeutils.ExternalTypeInfo;
import org.apache.flink.table.types.DataType;
import org.apache.flink.types.Row;
import org.apache.flink.types.RowKind;

@SuppressWarnings("deprecation")
public class Peer {
  static final int TURN_ROWS = 4096;
  static final Map<String, List<Column>> TABLES = new HashMap<>();
  static final AtomicLong BEGAN = new AtomicLong(), ENDED = new AtomicLong(), ROWS = new AtomicLong();
  static final DoubleAdder SUM = new DoubleAdder();

  /** Its values are numbers, the bits of doubles, microseconds, or where each text ends. */
  record Column(String name, String type, long[] values, byte[] text) {
    DataType dataType() {
      return switch (type) {
        case "TIMESTAMP" -> DataTypes.TIMESTAMP(3);
        case "TEXT" -> DataTypes.STRING();
        case "DOUBLE" -> DataTypes.DOUBLE();
        default -> DataTypes.BIGINT();
      };
    }

    Object at(int row, char kind) {
      if (kind == 'T' && text != null) {
        int start = row == 0 ? 0 : (int) values[row - 1];
        return StringData.fromBytes(text, start, (int) values[row] - start);
      } else if (kind == 'T') {
        return TimestampData.fromEpochMillis(values[row] / 1000);
      }
      return kind == 'D' ? (Object) Double.longBitsToDouble(values[row]) : (Object) values[row];
    }
  }

  /** The subtasks take runs of rows in turn. */
  static class Source extends RichParallelSourceFunction<RowData> {
    final String table;

    Source(String table) {
      this.table = table;
    }

    public void run(SourceContext<RowData> out) {
      BEGAN.accumulateAndGet(System.nanoTime(), Math::min);
      Column[] columns = TABLES.get(table).toArray(Column[]::new);
      char[] kinds = new char[columns.length];
      for (int at = 0; at < kinds.length; at++) kinds[at] = columns[at].type.charAt(0);
      var task = getRuntimeContext().getTaskInfo();
      int rows = columns[0].values.length, step = TURN_ROWS * task.getNumberOfParallelSubtasks();
      for (int first = TURN_ROWS * task.getIndexOfThisSubtask(); first < rows; first += step) {
        for (int row = first; row < Math.min(rows, first + TURN_ROWS); row++) {
          GenericRowData own = new GenericRowData(columns.length);
          for (int at = 0; at < columns.length; at++) own.setField(at, columns[at].at(row, kinds[at]));
          out.collect(own);
        }
      }
    }

    public void cancel() {}
  }

  static class Sink extends RichSinkFunction<Row> {
    long rows;
    double sum;

    public void invoke(Row row, Context context) {
      int sign = row.getKind() == RowKind.INSERT || row.getKind() == RowKind.UPDATE_AFTER ? 1 : -1;
      rows += sign;
      if (row.getField(row.getArity() - 1) instanceof Number last) sum += sign * last.doubleValue();
    }

    public void finish() {
      ENDED.accumulateAndGet(System.nanoTime(), Math::max);
      ROWS.addAndGet(rows);
      SUM.add(sum);
    }
  }

  /** A look-up in an array, which is faster than any join. The ads are numbered from 0. */
  public static class Campaign extends ScalarFunction {
    transient long[] campaigns;

    public long eval(Long ad) {
      if (campaigns == null) campaigns = TABLES.get("ads").get(1).values;
      return campaigns[ad.intValue()];
    }
  }

  static void load(Path folder) throws Exception {
    for (String line : Files.readAllLines(folder.resolve("columns.txt"))) {
      String[] words = line.split(" ");
      String file = words[0] + "." + words[1];
      var numbers = ByteBuffer.wrap(Files.readAllBytes(folder.resolve(file))).order(ByteOrder.LITTLE_ENDIAN).asLongBuffer();
      long[] values = new long[numbers.remaining()];
      numbers.get(values);
      byte[] text = words[2].equals("TEXT") ? Files.readAllBytes(folder.resolve(file + ".text")) : null;
      TABLES.computeIfAbsent(words[0], name -> new ArrayList<>()).add(new Column(words[1], words[2], values, text));
    }
  }

  static void run(String query, int parallelism, String delay) throws Exception {
    Configuration settings = Configuration.fromMap(Map.of(
        "pipeline.object-reuse", "true",
        "taskmanager.memory.managed.size", "1gb",
        "rest.bind-address", "127.0.0.1",
        "jobmanager.bind-host", "127.0.0.1",
        "taskmanager.bind-host", "127.0.0.1",
        "table.exec.mini-batch.enabled", String.valueOf(!query.contains("DESCRIPTOR")),
        "table.exec.mini-batch.allow-latency", "2s",
        "table.exec.mini-batch.size", "50000"));
    var environment = StreamExecutionEnvironment.createLocalEnvironment(parallelism, settings);
    var tables = StreamTableEnvironment.create(environment);
    tables.createTemporarySystemFunction("campaign", Campaign.class);
    TABLES.forEach((name, columns) -> {
      var fields = columns.stream().map(own -> DataTypes.FIELD(own.name, own.dataType())).toArray(DataTypes.Field[]::new);
      var time = columns.stream().filter(own -> own.type.equals("TIMESTAMP")).findFirst();
      if (time.isEmpty() || !query.matches(".*\\b(FROM|JOIN|TABLE) " + name + "\\b.*")) return;
      DataType type = DataTypes.ROW(fields).bridgedTo(RowData.class);
      DataStream<RowData> rows = environment.addSource(new Source(name), ExternalTypeInfo.<RowData>of(type));
      String watermark = time.get().name + " - INTERVAL '" + delay + "' SECOND";
      tables.createTemporaryView(name, rows, Schema.newBuilder().watermark(time.get().name, watermark).build());
    });
    Table result = tables.sqlQuery(query);
    tables.toChangelogStream(result).addSink(new Sink());
    BEGAN.set(Long.MAX_VALUE);
    ENDED.set(Long.MIN_VALUE);
    environment.execute();
    System.out.println((ENDED.get() - BEGAN.get()) / 1e9 + " " + ROWS.getAndSet(0) + " " + SUM.sumThenReset());
  }

  public static void main(String[] arguments) throws Exception {
    load(Path.of(arguments[0]));
    var lines = new BufferedReader(new InputStreamReader(System.in));
    for (String query; (query = lines.readLine()) != null; ) run(query, Integer.parseInt(arguments[1]), arguments[2]);
    System.exit(0);
  }
}
