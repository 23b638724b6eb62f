import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.UUID;
import java.util.concurrent.ConcurrentLinkedQueue;
import org.apache.beam.sdk.Pipeline;
import org.apache.beam.sdk.io.iceberg.IcebergCatalogConfig;
import org.apache.beam.sdk.io.iceberg.IcebergIO;
import org.apache.beam.sdk.options.PipelineOptionsFactory;
import org.apache.beam.sdk.schemas.Schema;
import org.apache.beam.sdk.transforms.Create;
import org.apache.beam.sdk.transforms.DoFn;
import org.apache.beam.sdk.transforms.ParDo;
import org.apache.beam.sdk.values.Row;
import org.apache.iceberg.catalog.TableIdentifier;

/**
 * Runs Beam's change-data sink and source on the direct runner. The sink's tables have the columns id and v.
 *
 * <p>Each line of input is a JSON request for one pipeline, and is answered with a line of JSON. The arguments
 * are further pipeline options.
 */
public final class ChangeData {
  private static final ObjectMapper JSON = new ObjectMapper();
  private static final Schema CHANGE =
      Schema.builder()
          .addStringField("kind")
          .addInt64Field("id")
          .addNullableStringField("v")
          .addInt64Field("position")
          .build();
  // The direct runner runs every step in this process.
  private static final Queue<List<Object>> CHANGES_READ = new ConcurrentLinkedQueue<>();

  public static void main(String[] arguments) throws Exception {
    List<String> options = new ArrayList<>(List.of(arguments));
    options.add("--targetParallelism=2");
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = input.readLine()) != null; ) {
      JsonNode request = JSON.readTree(line);
      Pipeline pipeline = Pipeline.create(PipelineOptionsFactory.fromArgs(options.toArray(String[]::new)).create());
      if (request.has("changes")) {
        write(pipeline, request);
      } else {
        read(pipeline, request);
      }
      CHANGES_READ.clear();
      pipeline.run().waitUntilFinish();
      System.out.println(JSON.writeValueAsString(Map.of("changes", CHANGES_READ)));
    }
    System.exit(0);
  }

  private static void write(Pipeline pipeline, JsonNode request) {
    List<Row> rows = new ArrayList<>();
    for (JsonNode change : request.get("changes")) {
      rows.add(
          Row.withSchema(CHANGE)
              .addValues(change.get(0).asText(), change.get(1).asLong(), change.get(2).textValue(), (long) rows.size())
              .build());
    }
    pipeline
        .apply(Create.of(rows).withRowSchema(CHANGE))
        .apply(
            IcebergIO.writeCdcRows(catalog(request))
                .to(table(request))
                .withEqualityColumns(List.of("id"))
                .withChangeTypeColumn("kind")
                .withSequenceNumberColumn("position")
                .withUpsert(true)
                .withNumShards(1)
                .withSinkId(request.get("sink").asText()));
  }

  private static void read(Pipeline pipeline, JsonNode request) {
    pipeline
        .apply(
            IcebergIO.readRows(catalog(request))
                .from(table(request))
                .withCdc()
                .fromSnapshot(request.get("first").asLong())
                .toSnapshot(request.get("last").asLong())
                .withMetadataColumns(List.of("_change_type", "_commit_snapshot_sequence_number")))
        .apply(ParDo.of(new Collect()));
  }

  private static final class Collect extends DoFn<Row, Void> {
    @ProcessElement
    public void process(@Element Row row) {
      List<Object> change = new ArrayList<>();
      change.add(row.getInt64("_commit_snapshot_sequence_number"));
      change.add(row.getString("_change_type"));
      // The two metadata columns come last.
      change.addAll(row.getValues().subList(0, row.getFieldCount() - 2));
      CHANGES_READ.add(change);
    }
  }

  private static IcebergCatalogConfig catalog(JsonNode request) {
    Map<String, String> properties = new HashMap<>();
    request.get("catalog").properties().forEach(entry -> properties.put(entry.getKey(), entry.getValue().asText()));
    // Beam caches tables by their catalog's properties, and each pipeline must start as in a new process.
    properties.put("pipeline", UUID.randomUUID().toString());
    return IcebergCatalogConfig.builder().setCatalogName("default").setCatalogProperties(properties).build();
  }

  private static TableIdentifier table(JsonNode request) {
    return TableIdentifier.parse(request.get("table").asText());
  }
}
