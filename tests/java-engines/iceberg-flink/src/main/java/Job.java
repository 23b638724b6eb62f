import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.iceberg.catalog.TableIdentifier;
import org.apache.iceberg.flink.CatalogLoader;
import org.apache.iceberg.flink.TableLoader;
import org.apache.iceberg.jdbc.JdbcCatalog;

/** What the programs share: name=value arguments, the table, an embedded Flink, and stdin. */
final class Job {
  interface Body {
    void run(Job job) throws Exception;
  }

  private final Map<String, String> arguments = new HashMap<>();
  private final BlockingQueue<String> commands = new LinkedBlockingQueue<>();

  Job(String[] args) {
    for (String argument : args) {
      String[] pair = argument.split("=", 2);
      arguments.put(pair[0], pair[1]);
    }
  }

  static void main(String[] args, Body body) {
    Job job = new Job(args);
    new Thread(job::readCommands).start();
    try {
      body.run(job);
    } catch (Throwable e) {
      fail(e);
    }
  }

  static void fail(Throwable cause) {
    cause.printStackTrace();
    Runtime.getRuntime().halt(1);
  }

  static void reply(String json, Object... values) {
    System.out.println(String.format(Locale.ROOT, json, values));
  }

  String text(String name) {
    return arguments.get(name);
  }

  int number(String name) {
    return Integer.parseInt(arguments.get(name));
  }

  String nextCommand() throws InterruptedException {
    return commands.take();
  }

  TableLoader tableLoader() {
    CatalogLoader catalog =
        CatalogLoader.custom(
            "default",
            withPrefix("catalog."),
            new org.apache.hadoop.conf.Configuration(),
            JdbcCatalog.class.getName());
    TableLoader loader = TableLoader.fromCatalog(catalog, TableIdentifier.parse(text("table")));
    loader.open();
    return loader;
  }

  StreamExecutionEnvironment environment() {
    Configuration config = Configuration.fromMap(withPrefix("flink."));
    return StreamExecutionEnvironment.createLocalEnvironment(1, config);
  }

  /** Starts the job. If it fails, so does this process. */
  static JobClient start(StreamExecutionEnvironment environment) throws Exception {
    JobClient client = environment.executeAsync();
    client
        .getJobExecutionResult()
        .whenComplete(
            (result, error) -> {
              if (error != null) {
                fail(error);
              }
            });
    return client;
  }

  Map<String, String> withPrefix(String prefix) {
    Map<String, String> found = new HashMap<>();
    arguments.forEach(
        (name, value) -> {
          if (name.startsWith(prefix)) {
            found.put(name.substring(prefix.length()), value);
          }
        });
    return found;
  }

  private void readCommands() {
    try (var in = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
      in.lines().forEach(commands::add);
    } catch (IOException e) {
      fail(e);
    }
    Runtime.getRuntime().halt(0);
  }
}
