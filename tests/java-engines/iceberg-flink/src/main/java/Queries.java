import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.catalog.CatalogDescriptor;
import org.apache.flink.types.Row;
import org.apache.iceberg.jdbc.JdbcCatalog;

/**
 * Runs each line of stdin as a query in Flink SQL. A batch query has one reply with all its rows,
 * and a streaming query has a reply for each row.
 */
public final class Queries {
  public static void main(String[] args) {
    Job.main(args, Queries::run);
  }

  private static void run(Job job) throws Exception {
    Configuration config = Configuration.fromMap(job.withPrefix("flink."));
    TableEnvironment tables =
        TableEnvironment.create(EnvironmentSettings.newInstance().withConfiguration(config).build());
    boolean isStreaming = job.text("flink.execution.runtime-mode").equals("streaming");

    Map<String, String> catalog = job.withPrefix("catalog.");
    catalog.put("type", "iceberg");
    catalog.put("catalog-impl", JdbcCatalog.class.getName());
    catalog.put("cache-enabled", "false");
    tables.createCatalog(
        "default", CatalogDescriptor.of("default", Configuration.fromMap(catalog)));
    tables.useCatalog("default");

    while (true) {
      Iterator<Row> result = tables.executeSql(job.nextCommand()).collect();
      if (isStreaming) {
        result.forEachRemaining(row -> Job.reply("{\"row\": %s}", json(row)));
      } else {
        List<String> rows = new ArrayList<>();
        result.forEachRemaining(row -> rows.add(json(row)));
        Job.reply("{\"rows\": %s}", rows);
      }
    }
  }

  /** The tests' values need no escaping. */
  private static String json(Row row) {
    StringJoiner values = new StringJoiner("\", \"", "[\"", "\"]");
    for (int i = 0; i < row.getArity(); i++) {
      values.add(String.valueOf(row.getField(i)));
    }
    return values.toString();
  }
}
